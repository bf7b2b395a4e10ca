// A conversation with a language model, shown as it is generated.

import { call, errorIn, events } from "./api.js";
import { field, h, problem } from "./dom.js";
import { counted, duration } from "./format.js";

export function chat(model, leaving) {
  const log = h("div", { class: "chat", role: "log", tabindex: 0, "aria-label": "Conversation" });
  const draft = h("textarea", { rows: 2, "aria-label": "Message", placeholder: "Enter sends. Shift+Enter starts a line." });
  const limit = h("input", { type: "number", min: 1, value: 256, required: true });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0.7, required: true });
  const button = h("button", { class: "primary" }, "Send");
  let [messages, running] = [[], null];

  async function answer(conversation, bubble, signal) {
    const [thought, said, footnote] = [h("p", { class: "quiet" }), h("p"), h("small", { class: "quiet" }, "…")];
    bubble.append(thought, said, footnote);
    const body = JSON.stringify({
      model,
      messages: conversation,
      max_tokens: limit.valueAsNumber,
      temperature: temperature.valueAsNumber,
      stream: true,
      stream_options: { include_usage: true },
    });
    const began = performance.now();
    let [ending, wasCut] = ["The answer broke off", false];
    try {
      for await (const text of events(await call("v1/chat/completions", { body, signal }))) {
        if (text === "[DONE]") break;
        const chunk = JSON.parse(text);
        if (chunk.error) throw new Error(errorIn(chunk));
        const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        const { delta = {}, finish_reason: reason } = chunk.choices[0] ?? {};
        if (delta.reasoning_content) thought.append(delta.reasoning_content);
        if (delta.content) said.append(delta.content);
        wasCut ||= reason === "length";
        if (chunk.usage) {
          const took = duration((performance.now() - began) / 1000);
          ending = `${counted(chunk.usage.completion_tokens, "token")} in ${took}${wasCut ? ", cut at the limit" : ""}`;
        }
        if (follows) log.scrollTop = log.scrollHeight;
      }
    } catch (error) {
      ending = signal.aborted ? "Stopped" : "Failed";
      if (!signal.aborted) footnote.before(problem(error.message));
    }
    footnote.textContent = ending;
    return said.textContent;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return running.abort();
    if (!draft.value.trim()) return;
    const [history, question] = [messages, { role: "user", content: draft.value }];
    const bubble = h("div", { class: "assistant" });
    log.append(h("div", { class: "user" }, h("p", {}, draft.value)), bubble);
    draft.value = "";
    running = new AbortController();
    button.textContent = "Stop";
    const answering = answer([...history, question], bubble, AbortSignal.any([running.signal, leaving]));
    log.scrollTop = log.scrollHeight;
    const content = await answering;
    if (content) history.push(question, { role: "assistant", content });
    running = null;
    button.textContent = "Send";
  }

  draft.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!running) draft.form.requestSubmit();
  };
  const onclick = () => {
    running?.abort();
    messages = [];
    log.replaceChildren();
  };
  const actions = h(
    "div",
    { class: "actions" },
    button,
    h("button", { type: "button", onclick }, "Clear"),
    field("Max tokens", limit),
    field("Temperature", temperature),
  );
  return h("form", { class: "stack", onsubmit }, log, draft, actions);
}
