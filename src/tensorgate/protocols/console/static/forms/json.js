// JSON that keeps each number as it was written, where JavaScript would round a 64-bit integer and refuse NaN.

// Short integers are passed over, since a picture has very many, and JavaScript keeps them as they are.
const STRING_OR_NUMBER = /("[^"\\]*(?:\\.[^"\\]*)*")|-?(?:NaN|Infinity|\d+[.eE][\d.eE+-]*|\d{16,})/g;
const MARK = "\0exact";

/** A number that JavaScript would write differently. It still counts as a number in arithmetic. */
export class Exact {
  constructor(text) {
    this.text = text;
  }

  valueOf() {
    return Number(this.text);
  }

  toString() {
    return this.text;
  }
}

export const isRecord = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;

export function parse(text) {
  const survives = (token) => Number.isFinite(Number(token)) && String(Number(token)) === token;
  const marked = text.replace(STRING_OR_NUMBER, (token, string) =>
    string || survives(token) ? token : JSON.stringify({ [MARK]: token }),
  );
  return marked === text ? JSON.parse(text) : JSON.parse(marked, (_, value) => (value?.[MARK] ? new Exact(value[MARK]) : value));
}

/** Undefined if the text is not JSON. */
export function parseIfJson(text) {
  try {
    return parse(text);
  } catch {
    return undefined;
  }
}

/** What is short stays on one line. `spell` gives the words for true, false, null and exact numbers. */
export function stringify(value, spell = String, indent = "") {
  if (typeof value === "string") return JSON.stringify(value);
  if (!Array.isArray(value) && !isRecord(value)) return spell(value);
  const inner = (each) => stringify(each, spell, `${indent}  `);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const parts = Array.isArray(value)
    ? value.map(inner)
    : Object.entries(value).flatMap(([key, each]) => (each === undefined ? [] : `${JSON.stringify(key)}: ${inner(each)}`));
  const line = open + parts.join(", ") + close;
  const isFlatList = Array.isArray(value) && !value.some((each) => Array.isArray(each) || isRecord(each));
  if (isFlatList || indent.length + line.length <= 80) return line;
  return `${open}\n${parts.map((part) => `${indent}  ${part}`).join(",\n")}\n${indent}${close}`;
}
