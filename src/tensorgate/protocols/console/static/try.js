// Forms that call a model through its ordinary routes. Numbers stay text both ways, because JavaScript would round
// 64-bit integers and refuse NaN.

import { call, errorIn, events } from "./api.js";
import { field, h, problem } from "./dom.js";
import { counted, duration, number } from "./format.js";

const MAX_FILLED = 2 ** 22;
const SHOWN_VALUES = 256;
const SHOWN_CHARACTERS = 20_000;
const SHOWN_REPLIES = 100;
const DATATYPES = "FP32 FP16 FP64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL BYTES".split(" ");
const EXAMPLE_VALUES = { BOOL: "true", BYTES: "Hello" };
const EXAMPLE_REQUESTS = {
  embeddings: { input: "Hello" },
  rerank: { query: "cats", documents: ["a dog", "a cat"] },
};
const STRING_OR_NUMBER = /("[^"\\]*(?:\\.[^"\\]*)*")|-?(?:NaN|Infinity|\d[\d.eE+-]*)/g;

const parse = (text) => JSON.parse(text.replace(STRING_OR_NUMBER, (token, string) => string ?? `"${token}"`));
const choice = (options) => h("select", {}, options.map((text) => h("option", { value: text }, text)));

export function tensorForm(name, { signatures, streams, stateful }, versions, leaving) {
  const signature = choice(Object.keys(signatures));
  const version = choice(["default", ...versions]);
  const place = h("div", { class: "stack" });
  let inputs;
  signature.onchange = () => {
    inputs = signatures[signature.value].inputs.map(inputFields);
    place.replaceChildren(...inputs.map(({ element }) => element));
  };
  if ("serving_default" in signatures) signature.value = "serving_default";
  signature.onchange();

  async function* send(signal) {
    const parameters = signature.value === "serving_default" ? {} : { signature_name: signature.value };
    if (stateful) {
      const id = 1 + Math.floor(Math.random() * 2 ** 52);
      Object.assign(parameters, { sequence_id: id, sequence_start: true, sequence_end: true });
    }
    const given = inputs.map(({ json }) => json()).filter(Boolean);
    const body = `{"parameters":${JSON.stringify(parameters)},"inputs":[${given.join()}]}`;
    const model = `v2/models/${encodeURIComponent(name)}${version.selectedIndex ? `/versions/${version.value}` : ""}`;
    const response = await call(`${model}/${streams ? "infer_stream" : "infer"}`, { body, signal });
    for await (const text of streams ? events(response) : [response.text()]) {
      const reply = parse(text);
      if (reply.error) throw new Error(errorIn(reply));
      yield h("div", {}, reply.outputs.map((output) => shownOutput(output, reply.model_version)));
    }
  }

  const choices = [signature.length > 1 && field("Signature", signature), versions.length > 1 && field("Version", version)];
  const hint = "Give a JSON list, or one value to fill the whole shape.";
  return sender([h("div", { class: "fields" }, choices), place], hint, send, leaving);
}

/** For the tasks that take JSON of their own. */
export function taskForm(name, { platform, route }, leaving) {
  if (route.startsWith("/v1/audio/")) return h("p", { class: "empty" }, `This model takes files. Call it at POST ${route}.`);
  const example = EXAMPLE_REQUESTS[platform];
  const request = h("textarea", { rows: 8, class: "code", spellcheck: "false" });
  request.value = JSON.stringify(example ? { model: name, ...example } : {}, null, 2);
  async function* send(signal) {
    yield block(await (await call(route.slice(1), { body: request.value || "{}", signal })).text());
  }
  return sender(field("Request", request), `POST ${route}`, send, leaving);
}

function inputFields({ name, datatype, example, optional }) {
  const type = choice(datatype ? [datatype] : DATATYPES);
  const shape = h("input", { class: "code", value: example.join(", "), placeholder: "scalar", spellcheck: "false" });
  const values = h("textarea", { rows: 2, class: "code", spellcheck: "false", placeholder: optional && "its default" });
  values.value = optional ? "" : (EXAMPLE_VALUES[datatype] ?? "1");

  function json() {
    if (optional && !values.value) return null;
    const sizes = shape.value.split(/[\s,[\]]+/).filter(Boolean);
    if (!sizes.every((size) => /^\d+$/.test(size))) throw new Error(`The shape of ${name} must be sizes, such as 1, 3.`);
    const head = JSON.stringify({ name, datatype: type.value, shape: sizes.map(Number) });
    return `${head.slice(0, -1)},"data":${data(sizes.reduce((count, size) => count * size, 1))}}`;
  }

  function data(count) {
    let text = values.value;
    try {
      if (Array.isArray(parse(text))) return text;
    } catch {
      if (type.value !== "BYTES") throw new Error(`The values of ${name} must be a JSON list, or one value.`);
    }
    if (count > MAX_FILLED) throw new Error(`${name} would have ${number(count)} values; this form fills up to ${number(MAX_FILLED)}.`);
    if (type.value === "BYTES") text = JSON.stringify(text);
    return `[${Array(count).fill(text).join()}]`;
  }

  const legend = h("legend", { class: "code name" }, name, datatype && h("span", { class: "tag" }, datatype));
  const fields = [!datatype && field("Type", type), field("Shape", shape), field("Values", values)];
  return { element: h("fieldset", {}, legend, h("div", { class: "fields" }, fields)), json };
}

function shownOutput({ name, datatype, shape, data }, version) {
  const values = data.slice(0, SHOWN_VALUES).map((value) => (datatype === "BYTES" ? JSON.stringify(value) : value));
  const more = data.length > SHOWN_VALUES ? `, and ${number(data.length - SHOWN_VALUES)} more` : "";
  const facts = h("span", { class: "quiet" }, ` ${datatype} [${shape.join(", ")}] from version ${version}`);
  return [h("p", { class: "code name" }, name, facts), block(values.join(", ") + more)];
}

function block(text) {
  const more = text.length > SHOWN_CHARACTERS ? ` … and ${number(text.length - SHOWN_CHARACTERS)} more characters` : "";
  return h("pre", { tabindex: 0 }, text.slice(0, SHOWN_CHARACTERS) + more);
}

/** `send` yields an element for each reply. */
function sender(controls, hint, send, leaving) {
  const [button, status] = [h("button", { class: "primary" }, "Run"), h("span", { class: "quiet", role: "status" }, hint)];
  const results = h("div", { class: "results" });
  let running = null;

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    running = new AbortController();
    button.textContent = "Stop";
    status.textContent = "Waiting…";
    results.replaceChildren();
    const began = performance.now();
    let replies = 0;
    try {
      for await (const reply of send(AbortSignal.any([running.signal, leaving]))) {
        results.append(reply);
        if (++replies > SHOWN_REPLIES) results.firstChild.remove();
      }
      status.textContent = `${counted(replies, "answer")} in ${duration((performance.now() - began) / 1000)}`;
    } catch (error) {
      status.textContent = running.signal.aborted ? "Stopped" : "Failed";
      if (!running.signal.aborted) results.append(problem(error.message));
    }
    running = null;
    button.textContent = "Run";
  }

  return h("form", { class: "stack", onsubmit }, controls, h("div", { class: "actions" }, button, status), results);
}
