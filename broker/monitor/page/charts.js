// A bundle's history as charts.

import { html, svg } from "./dom.js";

const CHARTS = [
  {
    title: "Slots in use",
    areas: ["slots.active", "slots.scoring", "slots.starting", "slots.warm", "slots.closing"],
    line: "capacity",
  },
  { title: "Queue", areas: ["queued"] },
  { title: "Seconds per episode", areas: ["time.model", "time.scoring", "time.tools", "time.deploy", "time.queue"] },
  { title: "Episodes per minute", areas: ["scored", "masked"] },
];
const PLOT = { left: 30, right: 272, top: 8, bottom: 118 };
const SHORTEST_SPAN = 30;

const word = (figure) => figure.split(".").at(-1);
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

function chart({ title, areas, line }, history) {
  const levels = [history.at.map(() => 0)];
  for (const figure of areas) levels.push(levels.at(-1).map((below, i) => below + history[figure][i]));
  const top = roundUp(Math.max(...levels.at(-1), ...(history[line] ?? [])) || 2);
  const span = Math.max(SHORTEST_SPAN, -history.at[0]);
  const x = (at) => PLOT.right + ((PLOT.right - PLOT.left) * at) / span;
  const y = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * value) / top;
  const points = (values) => values.map((value, i) => `${x(history.at[i]).toFixed(1)},${y(value).toFixed(1)}`);
  const ago = span < 120 ? `${Math.round(span)} s ago` : `${Math.round(span / 60)} min ago`;
  const drawing = svg(
    "svg",
    { viewBox: `0 0 ${PLOT.right} ${PLOT.bottom + 18}`, role: "img", "aria-label": title },
    ...[0, top / 2, top].flatMap((value) => [
      svg("line", { x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      svg("text", { x: PLOT.left - 5, y: y(value) + 3, "text-anchor": "end" }, compact.format(value)),
    ]),
    ...areas.map((figure, i) =>
      svg("polygon", { class: word(figure), points: [...points(levels[i + 1]), ...points(levels[i]).reverse()].join(" ") }),
    ),
    ...(line ? [svg("polyline", { class: line, points: points(history[line]).join(" ") })] : []),
    svg("text", { x: PLOT.left, y: PLOT.bottom + 13 }, ago),
    svg("text", { x: PLOT.right, y: PLOT.bottom + 13, "text-anchor": "end" }, "now"),
  );
  const legend = areas.map(word).map((name) => html("span", {}, html("i", { class: name }), name));
  return html("figure", {}, html("h3", {}, title), drawing, html("figcaption", {}, ...legend));
}

export const charts = (history) => html("div", { class: "charts" }, ...CHARTS.map((each) => chart(each, history)));
