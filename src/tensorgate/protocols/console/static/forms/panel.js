// The "Try it" card: it chooses the forms that fit a model, and keeps each with what was typed into it.

import { read } from "../api.js";
import { field, h, problem, show } from "../dom.js";
import { httpGraphForm, jsonForm, tableForm } from "./bodies.js";
import { chatForm } from "./chat.js";
import { choice, offer } from "./controls.js";
import { TASKS, taskForm } from "./huggingface.js";
import { completionForm, embeddingForm, imageForm, rerankForm, speechForm, transcriptionForm } from "./openai.js";
import { tensorForm } from "./tensors.js";

const USUAL = "default";
const BY_ROUTE = {
  "/v1/chat/completions": { Chat: chatForm, Completion: completionForm },
  "/v1/completions": { Completion: completionForm },
  "/v1/embeddings": { Embeddings: embeddingForm },
  "/v1/rerank": { Rerank: rerankForm },
  "/v1/audio/transcriptions": { Transcription: transcriptionForm },
  "/v1/audio/speech": { Speech: speechForm },
  "/v1/images/generations": { Image: imageForm },
};

/**
 * `{ title, make, takesVersion }` for each form, the most apt first.
 *
 * `make(model)` gives `{ element, refresh, update }`. `update`, if it has one, is called at once and whenever the
 * description may have changed.
 */
function formsFor({ platform, tasks, chats, table, signatures, prefers_json: prefersJson }) {
  const [first, later] = [[], []];
  const add = (list, title, make, takesVersion = true) => list.push({ title, make, takesVersion });
  const inputs = signatures.serving_default?.inputs ?? [];
  const takesHttp = inputs.some(({ tag }) => tag === "HTTP_REQUEST_PAYLOAD");
  if (takesHttp) add(first, "HTTP", httpGraphForm, false);
  if (table) add(first, "Table", tableForm);
  for (const task of tasks) {
    if (task.own) add(later, task.name, (model) => jsonForm(model, task));
    else if (task.name === "tensors" && !takesHttp) add(later, "Tensors", tensorForm);
    else if (task.name === "predict" && Object.hasOwn(TASKS, platform)) add(first, "Task", taskForm);
    else if (task.name === "predict") add(prefersJson ? first : later, "JSON", (model) => jsonForm(model, task));
    for (const [title, make] of Object.entries(BY_ROUTE[task.route] ?? {})) {
      if (title !== "Chat" || chats) add(first, title, make, false);
    }
  }
  return [...first, ...later];
}

/** `onchoice` is told whenever another version is chosen. */
export function tryPanel(name, onchoice) {
  const [version, tabs, place] = [choice([]), h("div", { class: "tabs", role: "group", "aria-label": "Form" }), h("div")];
  const [versionField, absence, waker] = [field("Version", version), h("p", { class: "quiet" }), wakingForm(name)];
  const made = new Map();
  let [descriptions, usual, wanted] = [{}, null, null];

  const model = {
    name,
    description: null,
    path: (end, api = "v2") => `${api}/models/${encodeURIComponent(name)}${version.selectedIndex > 0 ? `/versions/${version.value}` : ""}${end}`,
  };

  function draw() {
    const numbers = Object.keys(descriptions);
    // While no version serves, the last form stays as it was.
    if (numbers.length) offer(version, [USUAL, ...numbers]);
    absence.textContent = numbers.length ? "" : "No version serves just now.";
    model.description = descriptions[version.value] ?? descriptions[usual] ?? descriptions[numbers.at(-1)] ?? model.description;
    const isKnown = model.description && Object.keys(model.description.signatures).length > 0;
    const forms = isKnown ? formsFor(model.description) : [];
    const chosen = forms.find(({ title }) => title === wanted) ?? forms[0];
    const tab = ({ title }) => h("button", { "aria-pressed": String(title === chosen.title), onclick: () => choose(title) }, title);
    show(tabs, forms.length > 1 && forms.map(tab));
    versionField.hidden = numbers.length < 2 || !chosen?.takesVersion;
    const element = chosen ? formOf(chosen).element : model.description && !isKnown ? waker : null;
    if (element !== place.firstChild) place.replaceChildren(...(element ? [element] : []));
  }

  function formOf({ title, make }) {
    const key = title === "Task" ? model.description.platform : title;
    if (!made.has(key)) made.set(key, make(model));
    const form = made.get(key);
    form.update?.();
    form.refresh();
    return form;
  }

  function choose(title) {
    wanted = title;
    draw();
  }

  version.oninput = () => {
    draw();
    place.firstChild?.dispatchEvent(new Event("input")); // an error was about the other version
    onchoice();
  };
  const heading = h("div", { class: "heading" }, h("h2", {}, "Try it"), versionField, tabs);
  draw();
  return {
    element: h("section", { class: "card", "aria-label": "Try it" }, heading, absence, place),
    /** That of the version which the form calls. */
    description: () => model.description,
    update(...latest) {
      [descriptions, usual] = latest;
      draw();
    },
  };
}

/** Under a memory budget, a model that has never been loaded has no signature yet. Asking for it loads the model. */
function wakingForm(name) {
  const failure = h("div", { role: "alert" });
  async function onclick({ target }) {
    target.disabled = true;
    show(failure);
    await read(`v2/models/${encodeURIComponent(name)}`).catch((error) => show(failure, problem(error.message)));
    target.disabled = false;
  }
  const words = "Its inputs are not known until it has been loaded. Loading it may evict another model.";
  return h("div", { class: "empty" }, h("p", {}, words), h("button", { onclick }, "Load it"), failure);
}
