// One servable's page: its traffic, versions and rollout, what it takes, and a way to call it.

import { read } from "./api.js";
import { callList } from "./calls.js";
import { plots } from "./charts.js";
import { diagram } from "./diagram.js";
import { card, h, pill, problem, show, table } from "./dom.js";
import { duration } from "./format.js";
import { tryPanel } from "./forms/panel.js";
import { TRAFFIC_COLUMNS, trafficCells } from "./overview.js";
import { rolloutBadge, rolloutPanel } from "./rollout.js";
import { failingCalls, statePills } from "./troubles.js";

export function servablePage(name) {
  const [title, notice, versions] = [h("div", { class: "heading" }), h("div", { class: "stack" }), h("div")];
  const [chartPlace, about, unread] = [h("div"), h("div", { class: "stack" }), h("div")];
  const [rollout, trying, calls] = [rolloutPanel(name), tryPanel(name, drawAbout), callList(name)];
  const body = h(
    "div",
    { class: "page" },
    chartPlace,
    card("Versions", versions, rollout.element),
    unread,
    h("div", { class: "halves" }, trying.element, about),
    calls.element,
  );
  let [charts, chartKind, described] = [];

  function drawAbout() {
    about.replaceChildren(...(trying.description() ? aboutCards(trying.description()) : []));
  }

  async function describe(servable) {
    const loads = JSON.stringify([servable.loads, servable.state, servable.rollout.default, servable.rollout.serving]);
    if (described === loads) return;
    described = loads;
    try {
      const details = await read(`ui/api/servables/${encodeURIComponent(name)}`);
      if (described !== loads) return;
      trying.update(details.versions, servable.rollout.default);
      drawAbout();
      show(unread);
    } catch (error) {
      described = null;
      show(unread, problem(`Cannot read its description: ${error.message}`));
    }
  }

  // In a tab of its own, so that the forms keep what was typed. With an opener, that tab gets the key.
  const link = { href: `../docs/?model=${encodeURIComponent(name)}`, target: "_blank", rel: "opener", class: "aside" };
  const reference = () => h("a", link, "Its API");
  return {
    element: h("div", { class: "page" }, h("div", {}, h("a", { href: "#", class: "back" }, "← Overview"), title), notice, body),
    update(server, traffic) {
      const servable = server.servables.find((each) => each.name === name);
      const tags = servable && [statePills(servable, traffic), rolloutBadge(servable.rollout), h("span", { class: "quiet" }, servable.kind)];
      show(title, h("h1", { class: "name" }, name), tags, servable && reference());
      body.hidden = !servable;
      if (!servable) return show(notice, h("p", { class: "empty" }, "The server has nothing by this name."));
      show(notice, problem(servable.problem), problem(failingCalls(servable, traffic)));
      if (chartKind !== servable.kind) {
        chartKind = servable.kind;
        charts = plots(chartKind);
        chartPlace.replaceChildren(charts.element);
      }
      charts.update(traffic.history(name), traffic.recent(name));
      show(versions, versionTable(servable, traffic));
      rollout.update(servable);
      describe(servable);
      calls.update();
    },
  };
}

function versionTable({ name, versions, rollout }, traffic) {
  if (!versions.length) return h("p", { class: "empty" }, "It has no version yet.");
  const labels = Object.entries(rollout.labels);
  const rows = versions.toReversed().map(({ version, state, error, load_s: loadS }) => [
    [
      h("b", {}, version),
      labels.map(([label, labelled]) => labelled === version && h("span", { class: "tag" }, label)),
      problem(error),
    ],
    pill(state),
    duration(loadS || NaN),
    ...trafficCells(traffic.recent(name, version)),
  ]);
  return table([["Version"], ["State"], ["Loaded in", "figure wide"], ...TRAFFIC_COLUMNS], rows);
}

function aboutCards({ signatures, notes, tasks, diagram: nodes }) {
  const cards = nodes ? [card("Nodes", diagram(nodes))] : [];
  for (const [name, { inputs, outputs }] of Object.entries(signatures)) {
    const rows = Object.entries({ input: inputs, output: outputs }).flatMap(([role, tensors]) =>
      tensors.map((tensor) => [role, tensor.name, tensor.datatype ?? "any", tensor.shape ?? "any"]),
    );
    const columns = [["Role", "quiet"], ["Name", "code name"], ["Type", "code"], ["Shape", "code"]];
    if (rows.length) cards.push(card(Object.keys(signatures).length > 1 ? `Signature ${name}` : "Signature", table(columns, rows)));
  }
  const routes = tasks.filter(({ name }) => name !== "tensors").map(({ name, route }) => [name, `POST ${route}`]);
  const facts = [...routes, ...Object.entries(notes)].map(([topic, note]) => [h("dt", {}, topic), h("dd", {}, note)]);
  return facts.length ? [...cards, card("Notes", h("dl", { class: "facts" }, facts))] : cards;
}
