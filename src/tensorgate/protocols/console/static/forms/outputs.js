// Shows the tensors of a KServe reply: as top labels, a picture or a file where they are one, and always as rows.

import { h } from "../dom.js";
import { counted, number } from "../format.js";
import { fromBase64, sniffed } from "./files.js";
import { pictureLayout, toCanvas } from "./pixels.js";
import { product } from "./values.js";
import { block, fileView, folded, paged, ranking } from "./views.js";

const FEWEST_RANKED = 10;
const SHOWN_OF_BATCH = 4;

/** An output whose name is in `encoded` came as base64. */
export function outputsView({ outputs = [], model_version: version }, specs, encoded = []) {
  const views = outputs.map((output) => {
    const { name, datatype, shape } = output;
    const data = encoded.includes(name) ? output.data.map(textOrBlob) : output.data;
    const labels = specs.find((spec) => spec.name === name)?.labels;
    const tensor = { ...output, data, labels };
    const summary = filesView(tensor) ?? picturesView(tensor) ?? rankingsView(tensor);
    const facts = h("span", { class: "quiet" }, ` ${datatype} [${shape.join(", ")}] from version ${version}`);
    const values = summary ? [summary, folded(`All ${counted(data.length, "value")}`, () => rows(tensor))] : rows(tensor);
    return h("div", {}, h("p", { class: "code name" }, name, facts), values);
  });
  return h("div", { class: "stack" }, views);
}

/** Bytes that are not text become a blob. */
export function textOrBlob(encoded) {
  const content = fromBase64(encoded);
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(content);
  } catch {
    return sniffed(content);
  }
}

/** A line for each row of the last dimension, and a blank one between matrices. */
function rows({ datatype, shape, data }) {
  const spelt = (value) => (value instanceof Blob ? `(${counted(value.size, "byte")})` : JSON.stringify(value));
  const cells = data.map(datatype === "BYTES" ? spelt : String);
  const length = shape.at(-1) ?? 1;
  if (cells.length <= length) return block(cells.join(", "));
  const width = datatype === "BYTES" ? 0 : cells.reduce((widest, cell) => Math.max(widest, cell.length), 0);
  const line = (row, at) => (at && at % shape.at(-2) === 0 ? "\n" : "") + row.map((cell) => cell.padStart(width)).join(", ");
  return block(inPieces(cells, length).map(line).join("\n"), "rows");
}

const inPieces = (values, size) => Array.from({ length: values.length / size }, (_, at) => values.slice(at * size, (at + 1) * size));

const batchView = (items, noun, view) => paged(items.length, SHOWN_OF_BATCH, noun, (count) => items.slice(0, count).map(view));

/** A graph gives a file as a vector of bytes. */
function filesView({ name, datatype, shape, data }) {
  const whole = datatype === "UINT8" && shape.length === 1 && sniffed(Uint8Array.from(data));
  const blobs = whole?.type ? [whole] : data.filter((value) => value instanceof Blob);
  return blobs.length ? batchView(blobs, "file", (blob) => fileView(blob, name)) : null;
}

function picturesView({ name, datatype, shape, data }) {
  const layout = data.length && !["BYTES", "BOOL"].includes(datatype) && pictureLayout(shape);
  if (!layout) return null;
  return batchView(inPieces(data, product(shape.slice(-3))), "picture", (values) => {
    const range = datatype === "UINT8" ? [0, 255] : rangeOf(values);
    const caption = datatype !== "UINT8" && `Black is ${range[0].toPrecision(3)}, and white is ${range[1].toPrecision(3)}.`;
    return h("figure", {}, toCanvas(values, layout, range, `${name} as a picture`), h("figcaption", {}, caption));
  });
}

function rangeOf(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values.map(Number).filter(Number.isFinite)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

/** Without labels, rows of many floats are ranked by their index. */
function rankingsView({ datatype, shape, data, labels }) {
  const classes = shape.findLast((size) => size !== 1);
  const isNamed = labels && labels.length === classes;
  const couldScore = /^(?:FP|BF)/.test(datatype) && shape.length <= 2 && shape.at(-1) >= FEWEST_RANKED;
  if (!data.length || datatype === "BYTES" || !(isNamed || couldScore)) return null;
  const scores = inPieces(data, classes);
  return batchView(scores, "row", (row, at) => {
    const pairs = row.map((score, index) => [isNamed ? labels[index] : `index ${index}`, Number(score)]);
    const best = pairs.sort(([, a], [, b]) => Number.isNaN(a) - Number.isNaN(b) || b - a);
    return h("div", {}, scores.length > 1 && h("p", { class: "quiet" }, `Row ${number(at + 1)}`), ranking(best));
  });
}
