// A form that makes one call through a model's ordinary route, and shows its answers.

import { call, errorIn, events } from "../api.js";
import { h } from "../dom.js";
import { bytes, counted, duration } from "../format.js";
import { actionForm } from "./actions.js";
import { downloadLink } from "./files.js";
import { parseIfJson } from "./json.js";
import { block, jsonBlock } from "./views.js";

const SHOWN_ANSWERS = 100;
const MAX_STREAM_BYTES = 256 * 2 ** 20;
const LARGEST_SHOWN_BYTES = 64 * 2 ** 20;

/**
 * `request()` reads the `controls`, and gives the call:
 *
 * - `path`, and a `body` with its `type`, which is JSON unless it says otherwise;
 * - `streams` if events will come back, or `saveAs` with a name if a file will;
 * - `view(answer)`, which gives an element for each answer, if plain JSON will not do;
 * - `answered()`, which is told of a success.
 *
 * `request({ asCode: true })` may give a plainer call.
 */
export function callForm(controls, request) {
  const [status, results] = [h("span", { class: "quiet", role: "status" }), h("div", { class: "results" })];

  async function run(signal) {
    results.replaceChildren();
    status.replaceChildren("Waiting…");
    const texts = [];
    let ending = "Failed";
    try {
      const asked = await request({});
      const began = performance.now();
      const response = await call(asked.path, { body: asked.body, type: asked.type, signal });
      asked.answered?.();
      const count = await showAnswers(response, asked, texts);
      ending = `${counted(count, "answer")} in ${duration((performance.now() - began) / 1000)}`;
      results.firstChild?.scrollIntoView({ block: "nearest" });
    } finally {
      const cut = texts.length > SHOWN_ANSWERS && results.childElementCount === SHOWN_ANSWERS;
      const name = texts.length > 1 ? "replies.jsonl" : "reply.json";
      const saving = texts.length ? [" · ", downloadLink("Download", new Blob([texts.join("\n")]), name)] : [];
      status.replaceChildren(signal.aborted ? "Stopped" : ending, cut ? `, the last ${SHOWN_ANSWERS} shown` : "", ...saving);
    }
  }

  /** Keeps the text of each in `texts`, and returns how many there were. */
  async function showAnswers(response, { view = jsonBlock, saveAs }, texts) {
    if (saveAs) {
      results.append(view(await response.blob()));
      return 1;
    }
    const streams = response.headers.get("content-type")?.startsWith("text/event-stream");
    let size = 0;
    for await (const text of streams ? events(response) : [response.text()]) {
      if (text === "[DONE]") continue;
      if ((size += text.length) > MAX_STREAM_BYTES && streams) throw new Error(`The form stops a stream after ${bytes(MAX_STREAM_BYTES)}.`);
      texts.push(text);
      if (text.length > LARGEST_SHOWN_BYTES) throw new Error(`An answer of ${bytes(text.length)} is too large to show. Download it.`);
      const answer = parseIfJson(text);
      if (streams && answer?.error) throw new Error(errorIn(answer));
      const element = answer === undefined ? block(text) : view(answer);
      if (element !== results.lastChild) results.append(element);
      if (results.childElementCount > SHOWN_ANSWERS) results.firstChild.remove();
    }
    return texts.length;
  }

  return actionForm({ verb: "Run", before: controls, beside: status, after: results, run, describe: async () => request({ asCode: true }) });
}
