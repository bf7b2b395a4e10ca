// The server's recent slow and failed calls, each with where its time went.

import { read } from "./api.js";
import { h, pageOf, pill, problem, show, svg, table } from "./dom.js";
import { counted, duration, number } from "./format.js";

const ROWS = 8;
const PATIENCE_MS = 10_000;
const TINTS = { receive: "grey", load: "red", decode: "blue", queue: "amber", run: "green", encode: "violet" };
const KINDS = { All: null, Slow: "slow", Failed: "failed", Rejected: "rejected", Cancelled: "cancelled", Timed: "timed" };

/** Those of one servable, or of all if there is no `name`. */
export function callList(name) {
  const search = h("input", { type: "search", placeholder: "Request id", "aria-label": "Request id" });
  const kind = h("select", { "aria-label": "Outcome" }, Object.keys(KINDS).map((text) => h("option", {}, text)));
  const [list, footer] = [h("div", { class: "calls" }), h("div")];
  let [latest, rows, limit, isReading] = [null, new Map(), ROWS, false];

  /** A row keeps its element, and one that is open stays while newer calls come. */
  function draw() {
    if (!latest) return;
    const text = search.value.trim();
    const matches = (call) => [call.kind, null].includes(KINDS[kind.value]) && `${call.id} ${call.kserve_id ?? ""}`.includes(text);
    const keyOf = ({ time, id }) => `${time} ${id}`;
    const found = latest.requests.filter(matches);
    const shown = new Map(found.slice(0, limit).map((call) => [keyOf(call), rows.get(keyOf(call)) ?? { call, element: row(call, !name) }]));
    for (const [key, each] of rows) {
      if (each.element.open && matches(each.call)) shown.set(key, each);
      if (!shown.has(key)) each.element.remove();
    }
    rows = shown;
    [...rows.values()].forEach(({ element }, at) => list.children[at] === element || list.insertBefore(element, list.children[at]));
    const onclick = () => {
      limit += 4 * ROWS;
      draw();
    };
    show(
      footer,
      !rows.size && h("p", { class: "quiet" }, latest.requests.length ? "No call matches." : noneYet(latest)),
      found.length > limit && h("button", { class: "more", onclick }, `Show more (${number(found.length - limit)} left)`),
    );
  }

  search.oninput = kind.onchange = draw;
  const title = "Slow and failed calls";
  return {
    element: h("section", { class: "card", "aria-label": title }, h("div", { class: "heading" }, h("h2", {}, title), search, kind), list, footer),
    async update() {
      if (isReading) return;
      isReading = true;
      try {
        latest = await read(`ui/api/requests${name ? `/${encodeURIComponent(name)}` : ""}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
        draw();
      } catch (error) {
        show(footer, problem(`Cannot read the recent calls: ${error.message}`));
      }
      isReading = false;
    },
  };
}

const noneYet = ({ slow_s: limit }) =>
  `None lately. A call is slow if it takes ${limit === null ? "much longer than is usual for its model" : `over ${duration(limit)}`}.`;

function row(call, withModel) {
  const began = new Date(call.time * 1000);
  const isToday = began.toDateString() === new Date().toDateString();
  const [longest] = Object.entries(call.phases).sort(([, a], [, b]) => b - a);
  const gist = call.code === "OK" ? longest && `${duration(longest[1])} in ${longest[0]}` : (call.error ?? call.code);
  const summary = h(
    "summary",
    {},
    h("time", { class: "quiet", datetime: began.toISOString() }, isToday ? began.toLocaleTimeString("en-GB") : began.toLocaleDateString()),
    h("span", {}, pill(call.kind)),
    h("span", { class: "gist" }, withModel && call.model && h("b", {}, `${call.model} `), h("span", { class: "quiet" }, gist)),
    timeline(Object.entries(call.phases).map(([phase, seconds]) => [TINTS[phase], seconds]), call.total_s),
    h("span", { class: "figure" }, duration(call.total_s)),
  );
  return h("details", {}, summary, h("div", { class: "stack" }, particulars(call)));
}

/** `[tint, seconds]` parts, end to end. One with no tint is a gap. */
function timeline(parts, total) {
  let reached = 0;
  const bars = parts.map(([tint, seconds]) => {
    const width = (100 * seconds) / (total || 1);
    reached += width;
    return tint && svg("rect", { class: tint, x: `${reached - width}%`, width: `${width}%`, height: "100%" });
  });
  return svg("svg", { class: "timeline wide", "aria-hidden": "true" }, bars);
}

const batchText = (batch) => batch && `${counted(batch.requests, "request")}, ${counted(batch.rows, "row")}`;

function particulars(call) {
  const facts = {
    "Request id": h("span", { class: "code" }, call.id),
    "KServe id": call.kserve_id && h("span", { class: "code" }, call.kserve_id),
    Route: h("span", { class: "code" }, call.route),
    Model: call.model && [h("a", { href: pageOf(call.model) }, call.model), call.version && `, version ${call.version}`],
    Outcome: [call.code, call.status && ` (${call.status})`, call.error && `: ${call.error}`],
    Message: !["OK", "CANCELLED"].includes(call.code) && !call.error && "It went to the caller. It is not kept, since it may quote the request.",
    Batch: batchText(call.batch),
    "First answer": call.first_s && `after ${duration(call.first_s)}`,
    "Usual time": call.usual_s && duration(call.usual_s),
    "Not listed": call.skipped > 0 && `${counted(call.skipped, `other ${call.kind} call`)} just before it, to any model`,
  };
  const phase = ([name, seconds]) => h("div", { class: TINTS[name] }, h("dt", {}, name), h("dd", {}, duration(seconds)));
  return [
    h("dl", { class: "legend" }, Object.entries(call.phases).map(phase)),
    h("dl", { class: "facts" }, Object.entries(facts).map(([topic, value]) => value && [h("dt", {}, topic), h("dd", {}, value)])),
    call.nodes.length > 0 && nodeTable(call.nodes),
  ];
}

function nodeTable(nodes) {
  const end = Math.max(...nodes.map((node) => node.start_s + node.total_s));
  const columns = [["Node"], ["When", "wide"], ["Took", "figure"], ["Queue", "figure"], ["Run", "figure"], ["Batch", "wide"]];
  const cells = ({ name, failed, runs, start_s: start, total_s: total, queue_s: queue, run_s: run, batch }) => [
    [name, runs > 1 && h("span", { class: "tag" }, `${number(runs)} runs`), failed && pill("failed")],
    timeline([[null, start], [failed ? "red" : "green", total]], end),
    ...[total, queue, run].map((seconds) => duration(seconds ?? NaN)),
    batchText(batch) ?? "–",
  ];
  return table(columns, nodes.map(cells));
}
