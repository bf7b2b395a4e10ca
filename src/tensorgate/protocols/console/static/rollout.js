// A servable's rollout, and the operator's say in it. Versions are text, since they may be too long for a number.

import { administer } from "./api.js";
import { h, problem, show } from "./dom.js";
import { counted, number } from "./format.js";

export function rolloutBadge({ trial }) {
  if (!trial) return null;
  const { version, percent, shadow } = trial;
  const parts = [(percent > 0 || !shadow) && `canary ${number(percent)}%`, shadow && "shadow"];
  return h("span", { class: "tag" }, `v${version} ${parts.filter(Boolean).join(" + ")}`);
}

function shareOf({ percent, shadow, baseline }) {
  if (shadow && !percent) return `gets copies of the calls to version ${baseline}`;
  return `takes ${number(percent)}% of the calls from version ${baseline}${shadow ? ", and gets copies of the rest" : ""}`;
}

export function rolloutPanel(name) {
  const [element, failure] = [h("div", { class: "rollout" }), h("div", { role: "alert" })];
  let shownChoices;

  function button(label, verb, body, question) {
    async function onclick() {
      if (!confirm(question)) return;
      show(failure);
      try {
        await administer(`v2/rollouts/${encodeURIComponent(name)}/${verb}`, body);
      } catch (error) {
        show(failure, h("div", { class: "heading" }, problem(error.message), h("button", { onclick: () => show(failure) }, "Dismiss")));
      }
    }
    return h("button", { onclick }, label);
  }

  const promote = (version) =>
    button(`Promote version ${version}`, "promote", `{"version": ${version}}`, `Send the traffic of ${name} to version ${version}?`);
  const rollBack = (to) =>
    button(`Roll back to version ${to}`, "rollback", `{"to": ${to}}`, `Send the traffic of ${name} back to version ${to}?`);
  const line = (words, ...buttons) => h("div", { class: "heading" }, h("p", {}, words), buttons);

  function trialLine(trial, target) {
    const { version, answered, failed, doubtful, promote_after: goal } = trial;
    const words = [
      `Version ${version} ${shareOf(trial)}: ${number(answered)} answered, ${number(failed)} failed, ${number(doubtful)} doubtful. `,
      goal ? `It is promoted after ${counted(goal, "call")}.` : "It waits to be promoted.",
      goal > 0 && h("progress", { value: answered, max: goal, "aria-label": "Calls towards promotion" }),
    ];
    return line(words, promote(version), rollBack(target));
  }

  return {
    element: h("div", {}, element, failure),
    update({ rollout }) {
      const { trial, watch, held, settling, storage_error: unstored, default: usual, rollback_to: target } = rollout;
      const isLater = (version) => usual === null || BigInt(version) >= BigInt(usual);
      // A command's error is about the choices that there were.
      const choices = JSON.stringify([usual, target, trial?.version, held]);
      if (choices !== shownChoices) show(failure);
      shownChoices = choices;
      show(
        element,
        unstored && problem(`A decision is in force but not yet durable, so a restart would forget it: ${unstored}`),
        watch && line(`Version ${watch.version} is watched, and version ${watch.previous} stands by: ${number(watch.failed)} failed.`),
        settling.map((version) => line(`Version ${version} is loaded once its files stop changing.`)),
        trial && trialLine(trial, target),
        held.map(({ version, cause }) => line(`Version ${version} is held back. Cause: ${cause}.`, isLater(version) && promote(version))),
        !trial && target && line(`Version ${usual} takes the calls that name no version.`, rollBack(target)),
      );
    },
  };
}
