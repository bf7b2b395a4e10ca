// The live plots. A series is `[label, colour, tally => value]`; a value that is not a number leaves a gap.

import { h, show, svg } from "./dom.js";
import { duration, number } from "./format.js";

const HEIGHT = 132;
const [LEFT, TOP, BOTTOM] = [48, 8, 20];
const SHORTEST_S = 15;

const RATE = {
  title: "Calls a second",
  format: number,
  series: [
    ["answered", "blue", (t) => t.ok / t.span],
    ["failed", "red", (t) => t.failed / t.span],
  ],
};
const LATENCY = {
  title: "Latency",
  format: duration,
  series: [
    ["p50", "blue", (t) => t.quantile(0.5)],
    ["p99", "amber", (t) => t.quantile(0.99)],
  ],
};
const PHASES = {
  title: "Mean time by phase",
  format: duration,
  stacked: true,
  series: [
    ["run", "green", (t) => t.run_s / t.ok],
    ["queue", "amber", (t) => t.queue_s / t.ok],
    ["other", "grey", (t) => Math.max(0, t.total_s - t.run_s - t.queue_s) / t.ok],
  ],
};
const BATCH = { title: "Batch size", format: number, series: [["rows a run", "violet", (t) => t.rows / t.runs]] };
const TOKENS = { title: "Tokens a second", format: number, series: [["generated", "violet", (t) => t.tokens / t.span]] };

// Only a model has a queue and runs of its own.
const BY_KIND = { pipeline: [], graph: [], text_generation: [TOKENS], speech2text: [], text2speech: [], image_generation: [] };

export function plots(kind) {
  const all = [RATE, LATENCY, ...(BY_KIND[kind] ?? [PHASES, BATCH])].map(plot);
  const period = h("p", { class: "period" });
  return {
    element: h("div", {}, h("div", { class: "plots" }, all.map(({ element }) => element)), period),
    update(history, recent) {
      show(period, recent.span ? `Rates and times are over the last ${Math.max(1, Math.round(recent.span))} s.` : "Measuring…");
      for (const { update } of all) update(history, recent);
    },
  };
}

export function sparkline(history) {
  const rates = history.slice(history.findLastIndex(({ span }) => !span) + 1).map((tally) => tally.ok / tally.span);
  const top = Math.max(...rates);
  if (!(top > 0) || rates.length < 2) return null;
  const points = rates.map((rate, at) => [(at / (rates.length - 1)) * 96, 21 - (rate / top) * 19]);
  const area = svg("polygon", { points: [...points, [96, 22], [0, 22]].join(" ") });
  return svg("svg", { width: 96, height: 22, class: "blue", "aria-hidden": "true" }, area, line(points));
}

function plot({ title, format, series, stacked }) {
  const legend = h("dl", { class: "legend" });
  const picture = svg("svg", { height: HEIGHT, role: "img", "aria-label": `A plot of: ${title}` });
  let [history, recent, pointer] = [[], null, null];

  function draw() {
    const width = picture.getBoundingClientRect().width;
    const seconds = Math.max(SHORTEST_S, history[0]?.age ?? 0);
    const x = ({ age }) => width - 2 - (age / seconds) * (width - 2 - LEFT);
    const levels = [];
    for (const [, , value] of series) {
      const below = stacked && levels.at(-1);
      levels.push(history.map((tally, at) => value(tally) + (below ? below[at] : 0)));
    }
    const highest = Math.max(0, ...levels.flat().filter(Number.isFinite));
    const top = roundedUp(highest || 1);
    const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);
    const distance = (tally) => Math.abs(x(tally) - pointer);
    const pointed = pointer !== null && history.toSorted((a, b) => distance(a) - distance(b))[0];
    const text = (at, anchor, words) => svg("text", { x: at[0], y: at[1], "text-anchor": anchor }, words);

    const marks = series.map(([, colour], index) => {
      const points = (level) => history.map((tally, at) => [x(tally), y(level ? level[at] : 0)]);
      const floor = points(stacked && levels[index - 1]);
      const shaded = stacked || !index;
      const shapes = unbroken(points(levels[index])).map(({ from, run }) => [
        shaded && svg("polygon", { points: [...run, ...floor.slice(from, from + run.length).reverse()].join(" ") }),
        line(run),
      ]);
      return levels[index].some((value) => value > 0) && svg("g", { class: colour + (stacked ? " band" : "") }, shapes);
    });
    show(
      picture,
      [0, top / 2, top].map((value) => [
        svg("line", { x1: LEFT, x2: width, y1: y(value), y2: y(value) }),
        highest > 0 && text([LEFT - 6, y(value) + 4], "end", value ? format(value) : "0"),
      ]),
      text([LEFT, HEIGHT - 3], "start", `${Math.round(seconds)} s ago`),
      text([width, HEIGHT - 3], "end", "now"),
      highest > 0 ? marks : text([(LEFT + width) / 2, y(top * 0.7)], "middle", "Nothing to plot yet"),
      pointed && svg("line", { class: "cursor", x1: x(pointed), x2: x(pointed), y1: TOP, y2: y(0) }),
    );
    show(
      legend,
      series.map(([label, colour, value]) =>
        h("div", { class: colour }, h("dt", {}, label), h("dd", {}, format(value(pointed || recent)))),
      ),
    );
  }

  picture.onpointermove = picture.onpointerleave = (event) => {
    pointer = event.type === "pointermove" ? event.clientX - picture.getBoundingClientRect().left : null;
    draw();
  };
  return {
    element: h("section", { class: "card plot", "aria-label": title }, h("h2", {}, title), legend, picture),
    update(...latest) {
      [history, recent] = latest;
      draw();
    },
  };
}

/** A lone point is doubled, which draws it as a dot. */
function line(points) {
  const alone = points.length === 1;
  return svg("polyline", { points: (alone ? [...points, ...points] : points).join(" "), class: alone && "dot" });
}

function unbroken(points) {
  const runs = [];
  points.forEach((point, at) => {
    if (!Number.isFinite(point[1])) return;
    if (!Number.isFinite(points[at - 1]?.[1])) runs.push({ from: at, run: [] });
    runs.at(-1).run.push(point);
  });
  return runs;
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}
