// The forms of the Hugging Face tasks, which answer on `predict` as their pipelines do.

import { field, h } from "../dom.js";
import { parametersField, requiredFile, textBox, typeOf } from "./controls.js";
import { base64, filePicker } from "./files.js";
import { stringify } from "./json.js";
import { callForm } from "./runner.js";
import { boxedPicture, folded, jsonBlock, markedText, ranking, records } from "./views.js";

const labels = (answer) => ranking([answer].flat(2).map(({ label, score }) => [label, score]));

const listed = (found, nothing) => (found.length ? records(found) : h("p", { class: "quiet" }, nothing));

/**
 * By platform. A task with `texts` has a field for each, with an example, and any other takes a picture.
 * `view(answer, given)` gets the texts in that order, or the file.
 */
export const TASKS = {
  text_classification: { texts: { Text: "What a fine day." }, parameters: { top_k: null }, view: labels },
  zero_shot_classification: {
    texts: { Text: "The match went to extra time.", "Labels, with commas between": "sport, politics, cooking" },
    body: ([inputs, candidates]) => ({ inputs, parameters: { candidate_labels: candidates } }),
    view: (answer) => ranking(answer.labels.map((label, at) => [label, answer.scores[at]])),
  },
  token_classification: {
    texts: { Text: "The train from Paris to Geneva is run by SNCF." },
    parameters: { aggregation_strategy: "simple" },
    view: (found, [text]) => [
      markedText(text, found.map((each) => ({ ...each, label: each.entity_group ?? each.entity }))),
      listed(found, "No entity was found."),
    ],
  },
  question_answering: {
    texts: { Question: "Where does the train go?", Context: "The night train leaves at ten and goes to Vienna." },
    body: ([question, context]) => ({ inputs: { question, context } }),
    view: (found, [, context]) => [
      markedText(context, [found].flat().slice(0, 1)),
      ranking([found].flat().map(({ answer, score }) => [answer || "(no answer)", score])),
    ],
  },
  image_classification: { view: labels },
  object_detection: { view: (found, file) => [boxedPicture(file, found), listed(found, "Nothing was found.")] },
  image_embeddings: { parameters: { pool: true }, view: jsonBlock },
};

export function taskForm(model) {
  const task = TASKS[model.description.platform];
  const parameters = parametersField(task.parameters);
  const boxes = Object.values(task.texts ?? {}).map((example) => textBox(example, { rows: 2 }));
  const picker = filePicker("Choose or drop a picture", { accept: "image/*" });

  async function request() {
    const given = task.texts ? boxes.map(({ value }) => value) : requiredFile(picker, "a picture");
    const view = (answer) => h("div", { class: "stack" }, task.view(answer, given), task.view !== jsonBlock && folded("As JSON", () => jsonBlock(answer)));
    const [path, settings] = [model.path("/predict"), parameters.read()];
    if (!task.texts && !Object.keys(settings).length) return { path, body: given, type: typeOf(given), view };
    const body = task.body?.(given) ?? { inputs: task.texts ? given[0] : await base64(given) };
    return { path, body: stringify({ ...body, parameters: { ...body.parameters, ...settings } }), view };
  }

  const fields = task.texts ? Object.keys(task.texts).map((label, at) => field(label, boxes[at])) : picker.element;
  const form = callForm([fields, parameters.element], request);
  if (!task.texts) picker.takeDropsOn(form.element);
  return form;
}
