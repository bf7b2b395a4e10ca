// One servable's page: its traffic, versions and rollout, what it takes, and a way to call it.

import { read } from "./api.js";
import { plots } from "./charts.js";
import { chat } from "./chat.js";
import { diagram } from "./diagram.js";
import { card, h, pill, problem, show, table } from "./dom.js";
import { duration } from "./format.js";
import { TRAFFIC_COLUMNS, trafficCells } from "./overview.js";
import { rolloutBadge, rolloutPanel } from "./rollout.js";
import { taskForm, tensorForm } from "./try.js";

export function servablePage(name) {
  const [title, notice, versions] = [h("div", { class: "heading" }), h("div"), h("div")];
  const [chartPlace, trying] = [h("div"), h("div")];
  const [about, beside] = [h("div", { class: "stack" }), h("div", { class: "stack" })];
  const rollout = rolloutPanel(name);
  const body = h(
    "div",
    { class: "page" },
    chartPlace,
    card("Versions", versions, rollout.element),
    h("div", { class: "halves" }, h("div", { class: "stack" }, trying, about), beside),
  );
  const leaving = new AbortController();
  let [charts, chartKind, described, formFor] = [];

  async function describe(servable) {
    const loads = JSON.stringify([servable.loads, servable.state, servable.rollout.default]);
    if (described === loads) return;
    described = loads;
    try {
      const details = await read(`ui/api/servables/${encodeURIComponent(name)}`, { signal: leaving.signal });
      if (described !== loads) return;
      const numbers = Object.keys(details.versions);
      const usual = details.versions[servable.rollout.default] ?? details.versions[numbers.at(-1)];
      const cards = usual ? aboutCards(usual) : [];
      about.replaceChildren(...(usual?.diagram ? cards : []));
      beside.replaceChildren(...(usual?.diagram ? [card("Nodes", diagram(usual.diagram))] : cards));
      // What has been typed stays, unless the form no longer fits the model.
      const shape = JSON.stringify([numbers, usual?.platform, usual?.signatures]);
      if (formFor !== shape) trying.replaceChildren(usual ? form(name, usual, numbers, leaving.signal) : "");
      formFor = shape;
    } catch (error) {
      described = null;
      about.replaceChildren(problem(`Cannot read its description: ${error.message}`));
    }
  }

  return {
    element: h("div", { class: "page" }, h("div", {}, h("a", { href: "#", class: "back" }, "← Overview"), title), notice, body),
    close: () => leaving.abort(),
    update(server, traffic) {
      const servable = server.servables.find((each) => each.name === name);
      const tags = servable && [pill(servable.state), rolloutBadge(servable.rollout), h("span", { class: "quiet" }, servable.kind)];
      show(title, h("h1", { class: "name" }, name), tags);
      show(notice, servable ? problem(servable.problem) : h("p", { class: "empty" }, "The server has nothing by this name."));
      body.hidden = !servable;
      if (!servable) return;
      if (chartKind !== servable.kind) {
        chartKind = servable.kind;
        charts = plots(chartKind);
        chartPlace.replaceChildren(charts.element);
      }
      charts.update(traffic.history(name), traffic.recent(name));
      show(versions, versionTable(servable, traffic));
      rollout.update(servable);
      describe(servable);
    },
  };
}

function versionTable({ name, versions, rollout }, traffic) {
  if (!versions.length) return h("p", { class: "empty" }, "It has no version yet.");
  const labels = Object.entries(rollout.labels);
  const rows = versions.toReversed().map(({ version, state, error, load_s: loadS }) => [
    [
      h("b", {}, version),
      labels.map(([label, number]) => String(number) === version && h("span", { class: "tag" }, label)),
      problem(error),
    ],
    pill(state),
    duration(loadS || NaN),
    ...trafficCells(traffic.recent(name, version)),
  ]);
  return table([["Version"], ["State"], ["Loaded in", "figure wide"], ...TRAFFIC_COLUMNS], rows);
}

function form(name, description, versions, signal) {
  if (!Object.keys(description.signatures).length) return card("Try it", waker(name));
  if (description.platform === "text_generation") return card("Chat", chat(name, signal));
  const controls = description.route
    ? taskForm(name, description, signal)
    : tensorForm(name, description, versions, signal);
  return card("Try it", controls);
}

/** Under a memory budget, a model that has never been loaded has no signature yet. Asking for it loads the model. */
function waker(name) {
  const failure = h("div", { role: "alert" });
  async function onclick({ target }) {
    target.disabled = true;
    await read(`v2/models/${encodeURIComponent(name)}`).catch((error) => show(failure, problem(error.message)));
    target.disabled = false;
  }
  const words = "Its inputs are not known until it has been loaded. Loading it may evict another model.";
  return h("div", { class: "empty" }, h("p", {}, words), h("button", { onclick }, "Load it"), failure);
}

function aboutCards({ signatures, notes, route }) {
  const cards = [];
  for (const [name, { inputs, outputs }] of route ? [] : Object.entries(signatures)) {
    const rows = Object.entries({ input: inputs, output: outputs }).flatMap(([role, tensors]) =>
      tensors.map((tensor) => [role, tensor.name, tensor.datatype ?? "any", tensor.shape ?? "any"]),
    );
    const columns = [["Role", "quiet"], ["Name", "code name"], ["Type", "code"], ["Shape", "code"]];
    cards.push(card(Object.keys(signatures).length > 1 ? `Signature ${name}` : "Signature", table(columns, rows)));
  }
  const facts = Object.entries(route ? { route: `POST ${route}`, ...notes } : notes);
  if (facts.length) {
    cards.push(card("Notes", h("dl", { class: "facts" }, facts.map(([topic, note]) => [h("dt", {}, topic), h("dd", {}, note)]))));
  }
  return cards;
}
