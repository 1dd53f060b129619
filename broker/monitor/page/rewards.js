// How each job's reward has moved, as a chart for each. Its width follows the window, and its text keeps its size.

import { html, svg } from "./dom.js";

const ALWAYS_SHOWN = 3;
const VERSIONS_LISTED = 8;
const COLOURS = 4;

const figure = (value) => String(Number(value.toPrecision(3)));
const count = (value) => value.toLocaleString("en");
const percent = (value) => `${value.toFixed(2)}%`;

// Round bounds that hold the values, and 0. In halves, since a reward may be any finite number.
function bounds(values) {
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const step = 10 ** Math.floor(Math.log10(high / 2 - low / 2));
  if (!step) return [0, 1];
  const finite = (value) => Math.max(-Number.MAX_VALUE, Math.min(Number.MAX_VALUE, value));
  return [finite(Math.floor(low / step / 2) * 2 * step), finite(Math.ceil(high / step / 2) * 2 * step)];
}

function plot({ name, scored, stretches }, colourOf) {
  const lines = stretches.flatMap(({ points }) => Object.entries(points));
  const [low, high] = bounds(lines.flatMap(([, points]) => points.map(([, mean]) => mean)));
  const x = (place) => (100 * place) / scored;
  const y = (value) => 100 * ((high / 2 - value / 2) / (high / 2 - low / 2));
  const level = (value) => ({ y1: percent(y(value)), y2: percent(y(value)) });
  // Its first point comes twice, so that a line of one point shows as a dot.
  const drawn = (points) => [points[0], ...points].map(([place, mean]) => `${x(place)},${y(mean)}`).join(" ");
  return svg(
    "svg",
    { role: "img", "aria-label": `The reward of ${name}` },
    ...[low, low / 2 + high / 2, high].flatMap((value) => [
      svg("line", { x1: 0, x2: "100%", ...level(value) }),
      svg("text", { x: -6, y: percent(y(value)), dy: 4, "text-anchor": "end" }, figure(value)),
    ]),
    ...stretches.flatMap(({ start, scored, mean }) => [
      svg("line", { class: "mean", x1: percent(x(start)), x2: percent(x(start + scored)), ...level(mean) }),
      start && svg("line", { class: "reload", x1: percent(x(start)), x2: percent(x(start)), y1: 0, y2: "100%" }),
    ]),
    svg(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      ...lines.map(([split, points]) => svg("polyline", { class: colourOf(split), points: drawn(points) })),
    ),
  );
}

function legend({ stretches }, splits, colourOf) {
  const entry = (classes, text) => html("span", {}, html("i", { class: classes }), text);
  const versionOf = ({ version, mean, scored }) => `${version || "no version"}: mean ${figure(mean)} of ${count(scored)}`;
  const unlisted = Math.max(0, stretches.length - VERSIONS_LISTED);
  return html(
    "figcaption",
    {},
    ...splits.map((split) => entry(colourOf(split), split || "reward")),
    stretches.length > 1 && entry("reload", "reload"),
    unlisted && html("span", {}, `${unlisted} earlier versions, then`),
    ...stretches.slice(unlisted).map((stretch) => entry("mean", versionOf(stretch))),
  );
}

function chart(curve, tasksLink) {
  const splits = [...new Set(curve.stretches.flatMap(({ points }) => Object.keys(points)))];
  const colourOf = (split) => `split-${splits.indexOf(split) % COLOURS}`;
  const title = html("h3", {}, `Reward of ${curve.name}`);
  return html(
    "figure",
    { class: "curve", "data-key": curve.job },
    html("div", { class: "heading" }, title, html("small", {}, `${count(curve.scored)} scored`), tasksLink(curve.job)),
    html("div", { class: "plot" }, plot(curve, colourOf)),
    html("div", { class: "span" }, html("time", {}, curve.first_at), html("time", {}, curve.last_at)),
    legend(curve, splits, colourOf),
  );
}

export function rewardCharts({ curves, problem }, tasksLink) {
  if (problem) return html("small", { "data-key": "rewards" }, `There is no chart of rewards: ${problem}`);
  const grid = (some) => html("div", { class: "curves" }, ...some.map((curve) => chart(curve, tasksLink)));
  const earlier = curves.slice(ALWAYS_SHOWN);
  const folded = earlier.length && html("details", {}, html("summary", {}, `Earlier jobs: ${earlier.length}`), grid(earlier));
  return curves.length && html("div", { "data-key": "rewards" }, grid(curves.slice(0, ALWAYS_SHOWN)), folded);
}
