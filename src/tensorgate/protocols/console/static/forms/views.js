// Ways to show an answer. A view that leaves something out has a button for the rest.

import { h, svg, table } from "../dom.js";
import { counted, number } from "../format.js";
import { downloadLink, extensionOf, media } from "./files.js";
import { isRecord, stringify } from "./json.js";

const SHOWN_CHARACTERS = 20_000;
const SHOWN_RANKS = 5;
const SHOWN_ROWS = 20;
const GROWTH = 10;
const TINTS = ["blue", "green", "amber", "violet", "red"];

/** `draw(count)` shows the first `count` of `total` things. */
export function paged(total, first, noun, draw) {
  const [content, button] = [h("div", { class: "stack" }), h("button", { type: "button", class: "more" })];
  function grow(count) {
    content.replaceChildren(...[draw(Math.min(count, total))].flat());
    button.hidden = count >= total;
    button.textContent = `Show more (${counted(total - count, noun)} left)`;
    button.onclick = () => grow(count * GROWTH);
  }
  grow(first);
  return h("div", {}, content, button);
}

export const block = (text, style) =>
  paged(text.length, SHOWN_CHARACTERS, "character", (count) => h("pre", { tabindex: 0, class: style }, text.slice(0, count)));

export const jsonBlock = (value) => block(stringify(value));

/** Its content is made when it is first opened. */
export function folded(title, content) {
  const element = h("details", {}, h("summary", {}, title));
  element.addEventListener("toggle", () => element.append(content()), { once: true });
  return element;
}

/** `[label, score]` pairs, best first. Scores that could be probabilities get a bar. */
export function ranking(pairs) {
  const areShares = pairs.every(([, score]) => score >= 0 && score <= 1);
  const row = ([label, score]) => [
    h("dt", { class: "name" }, String(label)),
    h("dd", {}, areShares && h("progress", { value: Number(score), "aria-hidden": "true" }), scoreText(score)),
  ];
  return paged(pairs.length, SHOWN_RANKS, "score", (count) => h("dl", { class: "ranking" }, pairs.slice(0, count).map(row)));
}

function scoreText(score) {
  const size = Math.abs(score);
  return size && size < 1e-4 ? Number(score).toExponential(1) : Number(score).toFixed(4);
}

/** A table with a row for each item, and a column for each key if the items are records. */
export function records(items, heading = "Value") {
  const rows = items.map((item) => (isRecord(item) ? item : { [heading]: item }));
  const keys = [...new Set(rows.flatMap(Object.keys))];
  const cell = (value) => (typeof value === "string" ? value : value === undefined ? "" : stringify(value));
  const columns = [["Row", "quiet ordinal"], ...keys.map((key) => [key])];
  const cells = (row, at) => [number(at + 1), ...keys.map((key) => cell(Object.hasOwn(row, key) ? row[key] : undefined))];
  return paged(rows.length, SHOWN_ROWS, "row", (count) => table(columns, rows.slice(0, count).map(cells)));
}

/** Gives each label a colour, in the order of their first use. */
function tints() {
  const known = new Map();
  return (label) => known.get(label) ?? known.set(label, TINTS[known.size % TINTS.length]).get(label);
}

/** The text with each `{ start, end, label }` marked. Those count code points, as Python does. */
export function markedText(text, spans) {
  const [characters, tintOf, parts] = [[...text], tints(), []];
  let reached = 0;
  for (const { start, end, label } of spans.toSorted((a, b) => a.start - b.start)) {
    if (start < reached || !(end > start)) continue;
    const mark = h("mark", { class: tintOf(label) }, characters.slice(start, end).join(""), label && h("small", {}, label));
    parts.push(characters.slice(reached, start).join(""), mark);
    reached = end;
  }
  return h("p", { class: "prose" }, parts, characters.slice(reached).join(""));
}

/** The picture with each `{ label, score, box }` drawn on it. Boxes are in the upright picture's pixels. */
export function boxedPicture(file, found) {
  const [picture, overlay, tintOf] = [media(file, `${file.name}, with what was found`), svg("svg"), tints()];
  if (!picture) return null;
  picture.onload = () => {
    const { naturalWidth: width, naturalHeight: height } = picture;
    const size = Math.max(width, height) / 28;
    overlay.setAttribute("viewBox", `0 0 ${width} ${height}`);
    for (const { label, score, box } of found) {
      const outline = svg("rect", { x: box.xmin, y: box.ymin, width: box.xmax - box.xmin, height: box.ymax - box.ymin });
      const place = { x: Math.max(0, box.xmin) + size / 3, y: Math.max(0, box.ymin) + size, "font-size": size };
      overlay.append(svg("g", { class: tintOf(label) }, outline, svg("text", place, `${label} ${Number(score).toFixed(2)}`)));
    }
  };
  return h("div", { class: "boxed" }, picture, overlay);
}

/** A picture or a player if the blob is one, and a link to save it. */
export function fileView(blob, name, notes = []) {
  const file = `${name}.${extensionOf(blob)}`;
  const caption = h("figcaption", {}, notes.map((note) => `${note} · `), downloadLink(`Download ${file}`, blob, file));
  return h("figure", {}, media(blob, name), caption);
}
