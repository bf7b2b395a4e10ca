// Reads a tensor's values as people type and paste them, and works out the shape that they mean.

import { Exact, isRecord, parseIfJson } from "./json.js";

const TOKEN = /[[\]]|[^\s,;[\]]+/g;
const WORDS = { true: true, false: false, null: null, none: null };
const NOT_FINITE = /^([+-]?)(?:(nan)|inf(?:inity)?)$/;

export const product = (sizes) => sizes.reduce((count, size) => count * size, 1);

/** `{ values, shape }`, with the values flat. A lone value has the shape `[]`. */
export function readValues(text, datatype) {
  if (datatype !== "BYTES") return flattened(text.includes("[") ? bracketed(text) : unbracketed(text));
  const list = parseIfJson(text);
  return flattened(Array.isArray(list) ? list : text);
}

/** The shape for values that came as `found`. `dims` is the model's, with -1 for any size, if it has one. */
export function fittedShape(found, dims) {
  if (!dims) return found;
  const fits = (shape) => shape.length === dims.length && dims.every((dim, axis) => dim < 0 || dim === shape[axis]);
  const padded = [...Array(Math.max(0, dims.length - found.length)).fill(1), ...found];
  if (fits(padded)) return padded;
  const spread = dims.map(Math.abs);
  if (dims.includes(-1)) spread[dims.lastIndexOf(-1)] = product(found) / product(spread);
  // Rows that were given as rows are never cut up in another way.
  const withoutOnes = (shape) => shape.filter((size) => size !== 1).join();
  const keepsRows = found.length === 1 || withoutOnes(found) === withoutOnes(spread);
  return keepsRows && spread.every(Number.isInteger) && product(spread) === product(found) ? spread : found;
}

/** "kserve" or "tensorflow" if the text is a whole request in that protocol. */
export function protocolOf(text) {
  const request = /^\s*\{/.test(text) && parseIfJson(text);
  if (!isRecord(request) || !("inputs" in request || "instances" in request)) return null;
  return request.inputs?.[0]?.datatype ? "kserve" : "tensorflow";
}

function unbracketed(text) {
  if (/\d,\d/.test(text) && /\S[;\t]\S/.test(text)) throw new Error("its commas may be decimal marks; write 1.5 for 1,5, or use one separator");
  const rows = text.split(/[\r\n]/).flatMap((line) => (line.match(TOKEN) ? [line.match(TOKEN).map(scalar)] : []));
  const values = rows.flat();
  if (!values.length) throw new Error("there are no values");
  if (values.length === 1) return values[0];
  return rows.length > 1 && rows.every((row) => row.length === rows[0].length) ? rows : values;
}

/** JSON's lists, and also NumPy's, which have no commas. */
function bracketed(text) {
  const open = [[]];
  for (const [token] of text.matchAll(TOKEN)) {
    if (token === "[") open.push([]);
    else if (token !== "]") open.at(-1).push(scalar(token));
    else if (open.length > 1) open.at(-2).push(open.pop());
    else throw new Error("a bracket closes that never opened");
  }
  if (open.length > 1) throw new Error("a bracket is not closed");
  return open[0].length === 1 ? open[0][0] : open[0];
}

function scalar(token) {
  const word = token.replaceAll('"', "").replace("−", "-").toLowerCase();
  if (Object.hasOwn(WORDS, word)) return WORDS[word];
  const [special, sign, nan] = NOT_FINITE.exec(word) ?? [];
  if (special) return nan ? "NaN" : `${sign.replace("+", "")}Infinity`;
  if (/^-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[+-]?\d+)?$/.test(word)) return new Exact(word);
  if (!word || !Number.isFinite(Number(word))) throw new Error(`${token.slice(0, 40)} is not a number`);
  return Number(word);
}

function flattened(nested) {
  const shape = [];
  let values = [nested];
  while (values.some(Array.isArray)) {
    const { length } = values[0] ?? [];
    if (!values.every((row) => Array.isArray(row) && row.length === length)) throw new Error("the rows differ in length");
    shape.push(length);
    values = values.flat();
  }
  return { values, shape };
}
