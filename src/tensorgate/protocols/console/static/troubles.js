// What counts as a problem with a servable, in words for an operator.

import { pill } from "./dom.js";
import { counted, number } from "./format.js";

/** Fewer refusals than this may be one person's typing mistakes. */
const FEWEST_REFUSALS = 5;

/** A sentence for each problem, which names the version that it is about. */
export function troublesOf(servable, traffic) {
  const ofVersions = servable.versions.filter(({ error }) => error).toReversed();
  return [servable.problem, ...ofVersions.map(versionTrouble), failingCalls(servable, traffic)].filter(Boolean);
}

function versionTrouble({ version, state, error }) {
  if (state === "held") return `Version ${version} is ${error}`;
  return `Version ${version} ${state === "down" ? "is down" : "failed to load"}: ${error}`;
}

/** Null unless its calls fail: all since its last answer, or most of the recent ones. */
export function failingCalls({ name }, traffic) {
  const { failed, faults } = traffic.sinceLastAnswer(name);
  if (faults || failed >= FEWEST_REFUSALS) return `Its last ${failed > 1 ? counted(failed, "call") : "call"} failed.`;
  const recent = traffic.recent(name);
  if (recent.failed < FEWEST_REFUSALS || recent.failed <= recent.ok) return null;
  return `${number(recent.failed)} of its last ${number(recent.failed + recent.ok)} calls failed.`;
}

/** Its own state, which is `failing` while its calls fail, and that of its latest version with an error. */
export function statePills(servable, traffic) {
  const isFailing = ["ready", "dormant"].includes(servable.state) && failingCalls(servable, traffic);
  const latest = servable.versions.findLast(({ error, state }) => error && state !== servable.state);
  return [pill(isFailing ? "failing" : servable.state), latest && pill(latest.state, `v${latest.version} ${latest.state}`)];
}
