// A conversation with a language model, shown as it is generated. What is on the screen is what the next turn sends.

import { call, errorIn, events } from "../api.js";
import { field, h } from "../dom.js";
import { counted, duration } from "../format.js";
import { actionForm } from "./actions.js";
import { fieldRow, numberBox, numberIn, parametersField, textBox } from "./controls.js";
import { dataUrl, filePicker, media } from "./files.js";
import { stringify } from "./json.js";

export function chatForm(model) {
  const log = h("div", { class: "chat" });
  const draft = textBox("", { rows: 2, spellcheck: null, "aria-label": "Message", placeholder: "Enter sends. Shift+Enter starts a line." });
  const picker = filePicker("Choose or drop pictures for this message", { accept: "image/*", multiple: true });
  const [limit, temperature] = [numberBox(256, { min: 1 }), numberBox(0.7, { min: 0, max: 2, step: "any" })];
  const parameters = parametersField();
  const frame = h("div", { class: "conversation", role: "log", tabindex: 0, "aria-label": "Conversation" }, log);
  let messages = [];

  function request(conversation) {
    const settings = { max_tokens: numberIn(limit), temperature: numberIn(temperature), ...parameters.read() };
    const body = { model: model.name, messages: conversation, ...settings, stream: true, stream_options: { include_usage: true } };
    return { path: "v1/chat/completions", body: stringify(body), streams: true };
  }

  async function run(signal) {
    const [history, text, pictures] = [messages, draft.value, picker.files];
    if (!text.trim() && !pictures.length) return;
    const question = await message(text, pictures);
    const { path, body } = request([...history, question]);
    const asked = h("div", { class: "user" }, pictures.map((file) => media(file, file.name)), h("p", {}, text));
    const answer = answerBubble();
    log.append(asked, answer.element);
    frame.scrollTop = 0;
    draft.value = "";
    picker.hold([]);
    try {
      await answer.follow(await call(path, { body, signal }), signal);
    } finally {
      if (answer.hasBegun()) history.push(question, { role: "assistant", content: answer.text() });
      else if (history === messages) {
        // A message that got no answer goes back to the box, to be sent again or changed.
        asked.remove();
        answer.element.remove();
        draft.value = [text, draft.value].filter(Boolean).join("\n");
        picker.hold([...pictures, ...picker.files]);
      }
    }
  }

  async function describe() {
    const next = draft.value || picker.files.length || !messages.length ? [await message(draft.value || "Hello", picker.files)] : [];
    return request(next.length ? [...messages, ...next] : messages.slice(0, -1));
  }

  function onclick() {
    messages = [];
    form.stop();
    log.replaceChildren();
    form.refresh();
  }

  draft.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    draft.form.requestSubmit();
  };
  const settings = fieldRow(field("Max tokens", limit), field("Temperature", temperature), parameters.element);
  const beside = h("button", { type: "button", onclick }, "Clear");
  const form = actionForm({ verb: "Send", before: [frame, draft, picker.element], beside, after: settings, run, describe });
  picker.takeDropsOn(form.element);
  // A picture that is dropped on a model that reads none must be in sight, so that it can be removed.
  const update = () => void (picker.element.hidden = !model.description.sees_pictures && !picker.files.length);
  picker.element.oninput = update;
  return { ...form, update };
}

async function message(text, pictures) {
  const parts = await Promise.all(pictures.map(async (file) => ({ type: "image_url", image_url: { url: await dataUrl(file) } })));
  return { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
}

function answerBubble() {
  const [thought, said, footnote] = [h("p", { class: "quiet" }), h("p"), h("small", { class: "quiet" }, "…")];
  const began = performance.now();
  let isWhole = false;

  async function follow(response, signal) {
    let [ending, wasCut] = ["The answer broke off", false];
    try {
      for await (const text of events(response)) {
        if (text === "[DONE]") break;
        const chunk = JSON.parse(text);
        if (chunk.error) throw new Error(errorIn(chunk));
        const { delta = {}, finish_reason: reason } = chunk.choices.find(({ index }) => !index) ?? {};
        if (delta.reasoning_content) thought.append(delta.reasoning_content);
        if (delta.content) said.append(delta.content);
        for (const { function: tool } of delta.tool_calls ?? []) thought.append(tool.name ? `Calls ${tool.name} ` : "", tool.arguments ?? "");
        wasCut ||= reason === "length";
        if (chunk.usage) {
          const took = duration((performance.now() - began) / 1000);
          ending = `${counted(chunk.usage.completion_tokens, "token")} in ${took}${wasCut ? ", cut at the limit" : ""}`;
          isWhole = true;
        }
      }
    } finally {
      footnote.textContent = signal.aborted ? "Stopped" : ending;
    }
  }

  return {
    element: h("div", { class: "assistant" }, thought, said, footnote),
    follow,
    hasBegun: () => isWhole || Boolean(said.textContent || thought.textContent),
    text: () => said.textContent,
  };
}
