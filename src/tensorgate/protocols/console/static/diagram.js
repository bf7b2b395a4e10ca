// Draws a pipeline or graph from top to bottom. Boxes lie in even rows, and an arrow has a stop in each row that it
// crosses, so that it goes around the boxes there. Its first stop holds its label.

import { h, pageOf, svg } from "./dom.js";

const [LINE, GAP, ROW_GAP, MARGIN] = [16, 18, 22, 8];
const [NAME_WIDTH, REMARK_WIDTH] = [7.3, 6.7]; // of a character in the monospace font
const MAX_CHARACTERS = 48;
const HEAD = 8;
const SMALLEST_SCALE = 0.7;

export function diagram({ boxes, arrows }) {
  const loops = arrows.filter(({ source, target }) => source === target);
  const links = joined(arrows.filter(({ source, target }) => source !== target));
  const depths = depthsOf(boxes.length, links);
  const rows = Array.from({ length: 2 * depths.at(-1) + 1 }, () => []);
  const place = (row, item) => rows[row][rows[row].push({ above: [], ...item }) - 1];

  const nodes = boxes.map(({ name, remarks, model }, at) => {
    const lines = [...remarks, ...loops.filter(({ source }) => source === at).map(({ label }) => `loops on ${label}`)];
    const width = Math.max(clipped(name).length * NAME_WIDTH, widthOf(lines)) + 28;
    const isEnd = at === 0 || at === boxes.length - 1;
    return place(2 * depths[at], { name, lines, model, isEnd, width, height: LINE * (lines.length + 1) + 16 });
  });
  for (const link of links) {
    link.stops = [nodes[link.upper]];
    for (let row = 2 * depths[link.upper] + 1; row < 2 * depths[link.lower]; row++) {
      const lines = link.stops.length === 1 ? link.labels : [];
      link.stops.push(place(row, { lines, width: widthOf(lines), height: LINE * lines.length, above: [link.stops.at(-1)] }));
    }
    if (link.kind !== "side") nodes[link.lower].above.push(link.stops.at(-1));
    link.stops.push(nodes[link.lower]);
  }

  const [width, height] = arrange(rows);
  const head = svg("path", { d: `M0 0L${HEAD} ${HEAD / 2}L0 ${HEAD}z` });
  const marker = { id: "head", refX: HEAD, refY: HEAD / 2, markerWidth: HEAD, markerHeight: HEAD, markerUnits: "userSpaceOnUse" };
  const picture = svg(
    "svg",
    { width, viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "The nodes and their connections" },
    svg("marker", { ...marker, orient: "auto-start-reverse" }, head),
    links.map(drawnLink),
    nodes.map(drawnBox),
  );
  picture.style.minWidth = `${width * SMALLEST_SCALE}px`;
  return h("div", { class: "diagram scrolls", tabindex: 0 }, picture);
}

const clipped = (text) => (text.length > MAX_CHARACTERS ? `${text.slice(0, MAX_CHARACTERS - 1)}…` : text);
const widthOf = (lines) => Math.max(0, ...lines.map((line) => clipped(line).length * REMARK_WIDTH));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** Arrows of one kind between the same boxes become one link. */
function joined(arrows) {
  const groups = Map.groupBy(arrows, ({ source, target, kind }) => [source, target, kind].join());
  return [...groups.values()].map((group) => {
    const { source, target, kind } = group[0];
    const [upper, lower] = source < target ? [source, target] : [target, source];
    return { upper, lower, kind, back: source > target, labels: group.map(({ label }) => label) };
  });
}

/** Each box lies under all that feed it. One that nothing feeds sinks to just above its first reader. */
function depthsOf(count, links) {
  const depths = Array(count).fill(0);
  for (const { upper, lower } of links.toSorted((a, b) => a.lower - b.lower)) {
    depths[lower] = Math.max(depths[lower], depths[upper] + 1);
  }
  depths[count - 1] = Math.max(...depths.slice(0, -1)) + 1;
  for (let at = 1; at < count - 1; at++) {
    const readers = links.filter(({ upper }) => upper === at).map(({ lower }) => depths[lower]);
    if (!depths[at] && readers.length) depths[at] = Math.min(...readers) - 1;
  }
  return depths;
}

/** Gives each item its centre, as near as may be to those above it. Returns the size of the whole. */
function arrange(rows) {
  let top = MARGIN;
  for (const row of rows) {
    const fed = row.filter(({ above }) => above.length);
    for (const item of fed) item.wish = mean(item.above.map(({ x }) => x));
    fed.sort((a, b) => a.wish - b.wish);
    const tallest = Math.max(0, ...row.map(({ height }) => height));
    let right = -Infinity;
    for (const item of fed) {
      item.x = Math.max(item.wish, right + item.width / 2);
      right = item.x + item.width / 2 + GAP;
    }
    const drift = mean(fed.map(({ x, wish }) => x - wish));
    for (const item of fed) item.x -= drift;
    // Boxes with nothing above them go on the left, since long arrows tend to pass on the right.
    let left = fed.length ? fed[0].x - fed[0].width / 2 - GAP : 0;
    for (const item of row) {
      Object.assign(item, { y: top + tallest / 2, rowHeight: tallest });
      if (item.above.length) continue;
      item.x = left - item.width / 2;
      left -= item.width + GAP;
    }
    top += tallest + ROW_GAP;
  }
  const items = rows.flat();
  const left = Math.min(...items.map(({ x, width }) => x - width / 2)) - MARGIN;
  for (const item of items) item.x -= left;
  return [Math.max(...items.map(({ x, width }) => x + width / 2)) + MARGIN, top - ROW_GAP + MARGIN];
}

function drawnLink({ stops, kind, back, labels }) {
  const [first, label, last] = [stops[0], stops[1], stops.at(-1)];
  // It meets a box on the side nearest to where it goes, which keeps the ends of several links apart.
  const meets = (box, stop) => box.x + Math.max(-0.35 * box.width, Math.min(0.35 * box.width, stop.x - box.x));
  const xs = [meets(first, label), ...stops.slice(1, -1).map(({ x }) => x), meets(last, stops.at(-2))];
  let d = `M${xs[0]} ${first.y + first.height / 2}`;
  stops.slice(1).forEach((stop, at) => {
    const [from, to] = [stops[at].y + stops[at].rowHeight / 2, stop.y - stop.rowHeight / 2 - HEAD];
    d += `V${from}C${xs[at]} ${(from + to) / 2} ${xs[at + 1]} ${(from + to) / 2} ${xs[at + 1]} ${to}`;
  });
  d += `V${last.y - last.height / 2}`;
  return svg(
    "g",
    { class: `link ${kind}` },
    svg("path", { d, [back ? "marker-start" : "marker-end"]: "url(#head)" }),
    outline(label),
    written(label, labels),
  );
}

function drawnBox(box) {
  const parts = [outline(box, box.isEnd ? 16 : 8), written(box, [box.name, ...box.lines])];
  const kind = `box${box.isEnd ? " end" : ""}`;
  return box.model ? svg("a", { class: kind, href: pageOf(box.model) }, parts) : svg("g", { class: kind }, parts);
}

const outline = ({ x, y, width, height }, rx) => svg("rect", { x: x - width / 2, y: y - height / 2, width, height, rx });

const written = ({ x, y }, lines) =>
  lines.map((line, at) =>
    svg("text", { x, y: y + LINE * (at - (lines.length - 1) / 2) + 4 }, clipped(line), line !== clipped(line) && svg("title", {}, line)),
  );
