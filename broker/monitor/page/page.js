// Draws page.json, and keeps it up to date. Whenever what is shown is not the latest, the page says why.

import { charts } from "./charts.js";
import { html, update } from "./dom.js";

const PATIENCE = 10_000;
const FIRST_INTERVAL = 1;

const clock = (date) => date.toLocaleTimeString([], { hourCycle: "h23" });
const query = (name, value) => `${name}=${encodeURIComponent(value)}`;
const badge = (condition) => html("span", { class: `badge ${condition}` }, condition);
const tasksLink = (key) => html("a", { href: `tasks?${query("bundle", key)}` }, "tasks");
const clipped = (text) => html("span", { class: "clipped", title: text }, text);

function table({ title, columns, rows, names }) {
  const cell = (tag, text, i) => (i < names ? html(tag, { class: "words" }, clipped(text)) : html(tag, {}, text));
  const row = (tag, cells) => html("tr", {}, ...cells.map((text, i) => cell(tag, text, i)));
  const body = html("table", {}, row("th", columns), ...rows.map((cells) => row("td", cells)));
  const scroller = html("div", { class: "table", tabindex: 0, role: "region", "aria-label": title }, body);
  return html("div", { "data-key": title }, html("h3", {}, title), scroller);
}

// Notes

function reasonOf({ reason, whole_reason }) {
  if (!whole_reason) return reason && html("p", { class: "reason", "data-key": "reason" }, reason);
  const labels = [html("span", { class: "excerpt" }, reason), html("span", { class: "opened" }, "The whole reason")];
  return html("details", { class: "reason" }, html("summary", {}, ...labels), html("pre", {}, whole_reason));
}

function note(tag, classes, each) {
  const time = each.at && html("time", {}, clock(new Date(each.at * 1000)));
  const link = each.episode && html("a", { href: `episode?${query("id", each.episode)}` }, "transcript");
  const line = html("p", {}, time, html("span", {}, ` ${each.text} `), link);
  return html(tag, { class: `note ${classes}` }, line, reasonOf(each));
}

function banners(notes) {
  const each = notes.map((one) => note("div", `banner ${one.condition ?? "idle"}`, one));
  return notes.length && html("div", { class: "banners", "data-key": "banners" }, ...each);
}

function listed(title, notes) {
  const list = html("ul", { class: "notes" }, ...notes.map((each) => note("li", "", each)));
  return notes.length && html("div", { "data-key": title }, html("h3", {}, title), list);
}

// Sections

function rank({ key, name, condition, figures, notes }, shown) {
  const figure = ([label, value]) => html("span", {}, `${value} `, html("small", {}, label));
  const first = condition === "healthy" ? "" : notes[0].reason || notes[0].text;
  return html(
    "li",
    { "data-key": key, ...(key === shown && { "aria-current": "true" }) },
    badge(condition),
    html("a", { class: "clipped", title: name, href: `#${query("bundle", key)}` }, name),
    html("span", { class: "figures" }, ...Object.entries(figures).map(figure)),
    html("span", { class: "clipped first-note", title: first }, first),
    tasksLink(key),
  );
}

function ranking({ headline, bundles }, shown) {
  const list = html("ul", { class: "ranking" }, ...bundles.map((brief) => rank(brief, shown)));
  return html("section", { "data-key": "ranking" }, html("h2", {}, headline), list);
}

function bundle({ key, name, condition, summary, notes }, { tables, masks }, history) {
  const heading = [html("h2", {}, name), badge(condition), html("small", {}, summary), tasksLink(key)];
  return html(
    "section",
    { id: "bundle", "data-key": `bundle ${key}` },
    html("div", { class: "heading" }, ...heading),
    banners(notes),
    charts(history),
    html("div", { class: "tables" }, ...tables.map(table)),
    listed("Masks since the start", masks),
  );
}

function draw({ overview, shown, detail, history }) {
  const brief = overview.bundles.find((each) => each.key === shown);
  const last = [listed("Incidents", overview.incidents), brief && table(detail.workers)];
  update(document.querySelector("main"), [
    banners(overview.notices),
    overview.bundles.length > 1 && ranking(overview, shown),
    brief && bundle(brief, detail, history),
    html("section", {}, html("div", { class: "tables even" }, ...last)),
  ]);
}

// Keeping up

class Refused extends Error {}

async function ask() {
  const wanted = new URLSearchParams(location.hash.slice(1)).get("bundle") ?? "";
  // Made without the page's own address, which fetch refuses if a password is in it.
  const address = new URL(`page.json?${query("bundle", wanted)}`, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE) });
  if (response.status === 401) throw new Refused();
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

function whyStale(answer) {
  if (answer instanceof Refused) return "The broker refuses this page's token. Reload the page to give the new one.";
  if (answer instanceof Error) return `The broker does not answer (${answer.message}). Trying again.`;
  return getSelection().isCollapsed ? "" : "Updates are paused while text is selected.";
}

let wake = () => {};
addEventListener("hashchange", () => {
  getSelection().removeAllRanges();
  wake();
});

const stale = document.getElementById("stale");
let seconds = FIRST_INTERVAL;
while (true) {
  const answer = await ask().catch((error) => error);
  const why = whyStale(answer);
  document.body.classList.toggle("away", answer instanceof Error);
  stale.hidden = !why;
  if (stale.textContent !== why) stale.textContent = why;
  if (!why) {
    seconds = answer.interval;
    document.getElementById("updated").textContent = `updated ${clock(new Date())}`;
    draw(answer);
  }
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, seconds * 1000);
  });
}
