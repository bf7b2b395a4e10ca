// Forms that send a body as it is written: a model's own JSON, a table, or a request to an HTTP graph.

import { field, h } from "../dom.js";
import { textBox, typeOf } from "./controls.js";
import { filePicker } from "./files.js";
import { isRecord, parseIfJson, stringify } from "./json.js";
import { callForm } from "./runner.js";
import { jsonBlock, records } from "./views.js";

const MLFLOW_KEYS = ["dataframe_records", "dataframe_split", "instances", "inputs"];

const isRecordList = (value) => Array.isArray(value) && value.length > 0 && value.every(isRecord);

/** `request({ text, file })` gives the call. The text follows `example()` until it has been edited. */
function bodyForm({ label, prompt, example, request }) {
  const box = textBox("", { rows: 7, class: "code" });
  const picker = filePicker(prompt, { textBox: box });
  const typed = field(label, box);
  const oninput = () => void (typed.hidden = picker.files.length > 0);
  const controls = picker.takeDropsOn(h("div", { class: "stack", oninput }, picker.element, typed));
  let offered = "";
  return {
    ...callForm(controls, () => request({ text: box.value, file: picker.files[0] })),
    update() {
      if (box.value === offered) box.value = offered = example();
    },
  };
}

const asItIs = ({ text, file }) => (file ? { body: file, type: typeOf(file) } : { body: text.trim() ? text : "{}" });

/** For a Python model's `predict`, and for a backend's own task. */
export function jsonForm(model, { name, own }) {
  const view = (answer) => (isRecordList(answer) ? records(answer) : jsonBlock(answer));
  return bodyForm({
    label: "Request",
    prompt: "Choose or drop a file to send as the body",
    example: () => stringify(model.description.tasks.find((task) => task.name === name).example),
    request: (given) => ({ path: model.path(own ? `/tasks/${encodeURIComponent(name)}` : "/predict"), ...asItIs(given), view }),
  });
}

/** The path names the graph, so any body reaches it. */
export function httpGraphForm(model) {
  return bodyForm({
    label: "Request",
    prompt: "Choose or drop a file to send as the body",
    example: () => stringify({ model: model.name, stream: true, text: "one word at a time" }),
    request: (given) => ({ path: `v3/${encodeURIComponent(model.name)}`, ...asItIs(given), streams: parseIfJson(given.text)?.stream === true }),
  });
}

export function tableForm(model) {
  const view = ({ predictions }) => (Array.isArray(predictions) ? records(predictions, "Prediction") : jsonBlock(predictions));
  return bodyForm({
    label: "Rows, as CSV or JSON records",
    prompt: "Choose or drop a CSV or JSON file",
    example: () => model.description.table.csv,
    request: ({ text, file }) => ({ path: model.path("/invocations"), ...(file ? { body: file, type: "text/csv" } : tableBody(text)), view }),
  });
}

/** Records and rows get the wrapper that MLflow's route wants. */
function tableBody(text) {
  if (!/^\s*[[{]/.test(text)) return { body: text, type: "text/csv" };
  const given = parseIfJson(text);
  if (given === undefined || MLFLOW_KEYS.some((key) => key in given)) return { body: text };
  const rows = Array.isArray(given) ? given : [given];
  return { body: stringify(isRecordList(rows) ? { dataframe_records: rows } : { instances: rows }) };
}
