// The first page: all traffic, and a row for each servable.

import { callList } from "./calls.js";
import { plots, sparkline } from "./charts.js";
import { h, pageOf, problem, show, table } from "./dom.js";
import { bytes, counted, duration, number } from "./format.js";
import { rolloutBadge } from "./rollout.js";
import { statePills, troublesOf } from "./troubles.js";

const ROWS = 50;
const SPARKLINE_S = 60;

export const TRAFFIC_COLUMNS = [
  ["Calls/s", "figure"],
  ["Failed/s", "figure wide"],
  ["p50", "figure wide"],
  ["p99", "figure wide"],
];

export const trafficCells = (tally) => [
  number(tally.ok / tally.span),
  h("span", { class: tally.failed ? "bad" : "quiet" }, number(tally.failed / tally.span)),
  duration(tally.quantile(0.5)),
  duration(tally.quantile(0.99)),
];

export function overviewPage() {
  const [summary, list, charts, calls] = [h("p", { class: "summary" }), h("div"), plots(), callList()];
  const filter = h("input", { type: "search", placeholder: "Name, kind or state", "aria-label": "Filter" });
  const order = h("select", { "aria-label": "Order" }, ["By name", "Busiest first"].map((text) => h("option", {}, text)));
  let [server, traffic, limit] = [null, null, ROWS];

  function row(servable) {
    const { name, kind, versions, rollout } = servable;
    const serving = versions.filter((each) => ["ready", "dormant"].includes(each.state));
    return [
      [h("a", { href: pageOf(name), class: "name" }, name), troublesOf(servable, traffic).map(problem)],
      [statePills(servable, traffic), rolloutBadge(rollout)],
      kind,
      serving.map(({ version }) => version).join(", ") || "–",
      ...trafficCells(traffic.recent(name)),
      sparkline(traffic.history(name, undefined, SPARKLINE_S)),
    ];
  }

  /** All that the filter looks in. */
  function wordsOf(servable) {
    const badges = [...statePills(servable, traffic), rolloutBadge(servable.rollout)].filter(Boolean);
    const troubles = troublesOf(servable, traffic);
    const { name, kind, rollout } = servable;
    const shown = [name, kind, ...badges.map((badge) => badge.textContent), ...troubles];
    return [...shown, troubles.length ? "problem" : "", rollout.held.length ? "held" : ""].join(" ").toLowerCase();
  }

  function drawList() {
    const words = filter.value.toLowerCase().match(/\S+/g) ?? [];
    const found = server.servables
      .filter((servable) => words.every((word) => wordsOf(servable).includes(word)))
      .map((servable) => ({
        servable,
        troubled: troublesOf(servable, traffic).length > 0,
        calls: order.selectedIndex && traffic.recent(servable.name).ok,
      }))
      .sort((a, b) => b.troubled - a.troubled || b.calls - a.calls);
    if (!found.length) return show(list, h("p", { class: "empty" }, whyEmpty()));
    const columns = [["Name"], ["State"], ["Kind", "wide quiet"], ["Versions", "wide"], ...TRAFFIC_COLUMNS, ["Trend", "wide"]];
    const onclick = () => {
      limit += 4 * ROWS;
      drawList();
    };
    show(
      list,
      table(columns, found.slice(0, limit).map(({ servable }) => row(servable))),
      found.length > limit && h("button", { class: "more", onclick }, `Show more (${number(found.length - limit)} left)`),
    );
  }

  function whyEmpty() {
    if (server.servables.length) return "No servable matches the filter.";
    return server.ready ? "Nothing is served yet. A model put in the server's folder will appear here." : "Looking for models…";
  }

  filter.oninput = order.onchange = drawList;
  const heading = h("div", { class: "heading" }, h("h2", {}, "Servables"), filter, order);
  return {
    element: h(
      "div",
      { class: "page" },
      h("div", { class: "heading" }, h("h1", {}, "Overview"), summary),
      charts.element,
      h("section", { class: "card" }, heading, list),
      calls.element,
    ),
    update(...latest) {
      [server, traffic] = latest;
      const { servables, memory } = server;
      const troubled = servables.filter((each) => troublesOf(each, traffic).length).length;
      const dormant = servables.filter(({ state }) => state === "dormant").length;
      show(
        summary,
        h("span", {}, counted(servables.length, "servable")),
        dormant > 0 && h("span", {}, `${number(dormant)} dormant`),
        troubled > 0 && h("span", { class: "bad" }, `${number(troubled)} with a problem`),
        h("span", {}, `${counted(servables.reduce((sum, each) => sum + each.in_flight, 0), "call")} in flight`),
        memory && h("span", {}, `${bytes(memory.used)} of the ${bytes(memory.budget)} budget`),
      );
      charts.update(traffic.history(), traffic.recent());
      drawList();
      calls.update();
    },
  };
}
