// A servable's rollout, and the operator's say in it.

import { administer } from "./api.js";
import { h, problem, show } from "./dom.js";
import { counted, number } from "./format.js";

export function rolloutBadge({ trial, held }) {
  if (trial) return h("span", { class: "tag" }, `v${trial.version} ${trial.shadow ? "shadow" : `canary ${number(trial.percent)}%`}`);
  return held.length > 0 && h("span", { class: "tag" }, `v${held.at(-1).version} held`);
}

export function rolloutPanel(name) {
  const [element, failure] = [h("div", { class: "rollout" }), h("div", { role: "alert" })];

  function button(label, verb, request, question) {
    async function onclick() {
      if (!confirm(question)) return;
      show(failure);
      try {
        await administer(`v2/rollouts/${encodeURIComponent(name)}/${verb}`, request);
      } catch (error) {
        show(failure, problem(error.message));
      }
    }
    return h("button", { onclick }, label);
  }

  const promote = (version) =>
    button(`Promote version ${version}`, "promote", { version }, `Send the traffic of ${name} to version ${version}?`);
  function rollBack(to) {
    const target = to === undefined ? "the version before" : `version ${to}`;
    return button(`Roll back to ${target}`, "rollback", { to }, `Send the traffic of ${name} back to ${target}?`);
  }
  const line = (words, ...buttons) => h("div", { class: "heading" }, h("p", {}, words), buttons);

  function trialLine({ version, baseline, percent, shadow, answered, failed, doubtful, promote_after: goal }) {
    const share = shadow ? "gets copies of the calls to" : `takes ${number(percent)}% of the calls from`;
    const words = [
      `Version ${version} ${share} version ${baseline}: ${number(answered)} answered, ${number(failed)} failed, ${number(doubtful)} doubtful. `,
      goal ? `It is promoted after ${counted(goal, "call")}.` : "It waits to be promoted.",
      goal > 0 && h("progress", { value: answered, max: goal, "aria-label": "Calls towards promotion" }),
    ];
    return line(words, promote(version), rollBack(baseline));
  }

  return {
    element: h("div", {}, element, failure),
    update({ rollout, versions }) {
      const { trial, watch, held, settling, storage_error: unstored, default: usual } = rollout;
      const isHeld = (version) => held.some((each) => each.version === version);
      const earlier = versions
        .filter(({ error }) => !error)
        .map(({ version }) => Number(version))
        .findLast((version) => version < usual && !isHeld(version));
      show(
        element,
        unstored && problem(`A decision is in force but not yet durable, so a restart would forget it: ${unstored}`),
        watch && line(`Version ${watch.version} is watched, and version ${watch.previous} stands by: ${number(watch.failed)} failed.`),
        settling.map((version) => line(`Version ${version} is loaded once its files stop changing.`)),
        trial && trialLine(trial),
        held.map(({ version, cause }) =>
          line(`Version ${version} is held back. Cause: ${cause}.`, version >= usual && promote(version)),
        ),
        // The folder may hold earlier versions that this server has never loaded.
        !trial && usual > 1 && line(`Version ${usual} takes the calls that name no version.`, rollBack(earlier)),
      );
    },
  };
}
