// Draws page.json, and keeps it up to date. Whenever what is shown is not the latest, the page says why.

import { charts } from "./charts.js";
import { html, update } from "./dom.js";
import { rewardCharts } from "./rewards.js";

const PATIENCE = 10_000;
const FIRST_INTERVAL = 1;
const RESTS_PER_CHART = 10;

const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));
const badge = (condition) => html("span", { class: `badge ${condition}` }, condition);
const tasksLink = (bundle, job) => html("a", { href: `tasks?${query({ bundle, job })}` }, "tasks");
const named = (text) => html("span", { class: "name" }, text);

function table({ title, columns, rows, names }) {
  const cell = (tag, text, i) => (i < names ? html(tag, { class: "words" }, named(text)) : html(tag, {}, text));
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
  const time = each.at && html("time", {}, each.at);
  const link = each.episode && html("a", { href: `episode?${query({ id: each.episode })}` }, "transcript");
  const all = each.episodes?.verdict && html("a", { href: `episodes?${query(each.episodes)}` }, "all of them");
  const line = html("p", {}, time, html("span", {}, ` ${each.text} `), link, all);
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
    html("a", { class: "name", href: `#${query({ bundle: key })}` }, name),
    html("span", { class: "figures" }, ...Object.entries(figures).map(figure)),
    html("span", { class: "first-note", title: first }, first),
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
    rewards.bundle === key && rewardCharts(rewards, (job) => tasksLink(key, job)),
    charts(history),
    html("div", { class: "tables" }, ...tables.map(table)),
    listed("Masks since the start", masks),
  );
}

function draw({ overview, shown, unknown, detail, history }) {
  const brief = overview.bundles.find((each) => each.key === shown);
  const last = [listed("Incidents", overview.incidents), brief && table(detail.workers)];
  update(document.querySelector("main"), [
    banners([...overview.notices, ...(unknown ? [{ text: `There is no bundle "${unknown}".`, condition: "troubled" }] : [])]),
    (unknown || overview.bundles.length > 1) && ranking(overview, shown),
    brief && bundle(brief, detail, history),
    html("section", {}, html("div", { class: "tables even" }, ...last)),
  ]);
}

// Keeping up

class Refused extends Error {}

async function ask(file, bundle, signal) {
  // Made without the page's own address, which fetch refuses if a password is in it.
  const address = new URL(`${file}?${query({ bundle })}`, location.origin + location.pathname);
  const response = await fetch(address, { signal });
  if (response.status === 401) throw new Refused();
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

function whyStale(answer) {
  if (answer instanceof Refused) return "The broker refuses this page's token. Reload the page to give the new one.";
  if (answer instanceof Error) return `The broker does not answer (${answer.message}). Trying again.`;
  return getSelection().isCollapsed ? "" : "Updates are paused while text is selected.";
}

// The rewards come apart from the rest, and seldom if they take long, so that a long journal holds nothing up.
let rewards = {};
let rewardsDueAt = 0;

async function renewRewards(bundle) {
  const began = performance.now();
  if (began < rewardsDueAt && (rewards.bundle === bundle || rewardsDueAt === Infinity)) return;
  rewardsDueAt = Infinity;
  const answer = await ask("rewards.json", bundle).catch(() => null);
  const took = Math.min(performance.now() - began, PATIENCE);
  rewardsDueAt = performance.now() + RESTS_PER_CHART * took;
  if (!answer) return;
  const isNew = rewards.bundle !== bundle;
  rewards = { ...answer, bundle };
  if (isNew) wake();
}

let wake = () => {};
addEventListener("hashchange", () => {
  getSelection().removeAllRanges();
  wake();
});

const stale = document.getElementById("stale");
let seconds = FIRST_INTERVAL;
while (true) {
  const wanted = new URLSearchParams(location.hash.slice(1)).get("bundle");
  const answer = await ask("page.json", wanted, AbortSignal.timeout(PATIENCE)).catch((error) => error);
  const why = whyStale(answer);
  document.body.classList.toggle("away", answer instanceof Error);
  stale.hidden = !why;
  if (stale.textContent !== why) stale.textContent = why;
  if (!why) {
    seconds = answer.interval;
    document.getElementById("updated").textContent = `updated ${answer.at}`;
    draw(answer);
    if (answer.shown) renewRewards(answer.shown);
  }
  await new Promise((resolve) => {
    wake = resolve;
    setTimeout(resolve, seconds * 1000);
  });
}
