// The fields that several forms have.

import { field, h } from "../dom.js";
import { isRecord, parseIfJson, stringify } from "./json.js";

export function textBox(value, { rows = 3, ...attributes } = {}) {
  const box = h("textarea", { rows, spellcheck: "false", ...attributes });
  box.value = value;
  return box;
}

export const numberBox = (value, attributes) => h("input", { type: "number", value, ...attributes });

/** Undefined for an empty box, which leaves the setting to the server. A long integer, such as a seed, is not rounded. */
export function numberIn({ value, valueAsNumber }) {
  if (!value) return undefined;
  return /^\d{16,}$/.test(value) ? BigInt(value) : valueAsNumber;
}

export const options = (texts) => texts.map((text) => h("option", { value: text }, text));

export const choice = (texts) => h("select", {}, options(texts));

/** Keeps what was chosen, if that is still on offer. */
export function offer(select, texts) {
  if (JSON.stringify([...select.options].map(({ value }) => value)) === JSON.stringify(texts)) return;
  const chosen = select.value;
  select.replaceChildren(...options(texts));
  if (texts.includes(chosen)) select.value = chosen;
}

export const fieldRow = (...fields) => h("div", { class: "fields" }, fields);

export const linesOf = (box) => box.value.split("\n").filter((line) => line.trim());

/** For whatever a request may hold that has no field of its own. */
export function parametersField(example = {}) {
  const box = h("input", { class: "code", spellcheck: "false", placeholder: "A JSON object" });
  if (Object.keys(example).length) box.value = stringify(example);
  return {
    element: h("div", { class: "grows" }, field("Parameters", box)),
    read() {
      const given = box.value.trim() ? parseIfJson(box.value) : {};
      if (!isRecord(given)) throw new Error('The parameters must be a JSON object, such as {"top_k": 3}.');
      return given;
    },
  };
}

export function requiredFile(picker, noun) {
  if (!picker.files.length) throw new Error(`Choose ${noun} first.`);
  return picker.files[0];
}

export const typeOf = (file) => file.type || "application/octet-stream";
