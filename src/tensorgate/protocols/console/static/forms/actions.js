// The buttons under every form: Run, Stop, and the call as code.

import { h, problem } from "../dom.js";
import { snippet } from "./snippets.js";

/**
 * Makes a form of `before`, its buttons, and `after`. On submit it calls `run(signal)`, one at a time. `describe()`
 * gives the call that would be made. An error of either is shown by the buttons, until the next edit or run.
 */
export function actionForm({ verb, before, beside, after, run, describe }) {
  const [failure, code] = [h("div", { role: "alert" }), h("div")];
  let [running, language] = [null, null];
  // The second click of a double click would repeat a call that is quick.
  const start = h("button", { class: "primary", onclick: (event) => event.detail < 2 }, verb);
  const stop = h("button", { type: "button", hidden: true, onclick: () => running?.abort() }, "Stop");
  const toggles = ["curl", "Python"].map((name) => h("button", { type: "button", "aria-pressed": "false", onclick: () => toggle(name) }, name));

  function fail(error) {
    failure.replaceChildren(problem(error.message));
    failure.scrollIntoView({ block: "nearest" });
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    failure.replaceChildren();
    [start.ariaDisabled, stop.hidden] = ["true", false];
    await run(running.signal).catch((error) => running.signal.aborted || fail(error));
    if (document.activeElement === stop) start.focus();
    [start.ariaDisabled, stop.hidden, running] = [null, true, null];
    writeCode();
  }

  function toggle(name) {
    language = language === name ? null : name;
    for (const button of toggles) button.ariaPressed = String(button.textContent === language);
    code.replaceChildren();
    writeCode();
  }

  let edits = 0;
  async function writeCode() {
    const edit = ++edits;
    if (!language) return;
    const written = await describe().then(
      (call) => snippet(language, call),
      (error) => problem(error.message),
    );
    if (edit === edits) code.replaceChildren(written);
  }

  function oninput() {
    failure.replaceChildren();
    writeCode();
  }

  const buttons = h("div", { class: "actions" }, start, stop, beside, h("div", { class: "tabs", role: "group", "aria-label": "As code" }, toggles));
  const element = h("form", { class: "stack", onsubmit, oninput }, before, buttons, failure, code, after);
  return { element, refresh: writeCode, stop: () => running?.abort() };
}
