// Reads the server about once a second, and hands each reading to the page that the address names.

import { askForKey, key, read } from "./api.js";
import { h, pill, problem, show } from "./dom.js";
import { overviewPage } from "./overview.js";
import { servablePage } from "./servable.js";
import { Traffic } from "./traffic.js";

const PATIENCE_MS = 10_000;

const main = document.querySelector("main");
const [version, health, outage, forget] = ["version", "health", "outage", "forget"].map((id) =>
  document.getElementById(id),
);
const traffic = new Traffic();
/** Every page that has been opened, by its servable's name, so that coming back finds it as it was left. */
const pages = new Map();
let [server, page] = [null, null];

// A reading costs the server something for each servable, so one with very many is asked less often.
const periodMs = () => Math.max(1000, 4 * (server?.servables.length ?? 0));

function open() {
  if (page) page.scrolled = scrollY;
  const name = new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
  if (!pages.has(name)) pages.set(name, name ? servablePage(name) : overviewPage());
  page = pages.get(name);
  document.title = name ? `${name} · Tensorgate` : "Tensorgate";
  main.replaceChildren(page.element);
  page.update(server, traffic);
}

async function refresh() {
  try {
    server = await read("ui/api/servables", { signal: AbortSignal.timeout(PATIENCE_MS) });
  } catch (error) {
    if (error.status === 401) return unlock().then(refresh);
    main.classList.add("stale");
    show(health, pill("unreachable"));
    show(outage, problem(`Cannot read the server: ${error.message}. What is shown may be out of date. Trying again…`));
    return;
  }
  traffic.record(server, periodMs() / 1000);
  main.classList.remove("stale");
  show(version, server.version);
  show(health, pill(server.ready ? "ready" : "not ready"));
  show(outage);
  forget.hidden = !key.get();
  if (page) page.update(server, traffic);
  else open();
}

async function unlock() {
  server = page = null;
  show(health, pill("locked"));
  show(outage);
  let error = key.get() && "The server does not accept that key.";
  key.forget();
  forget.hidden = true;
  for (;;) {
    const button = h("button", { class: "primary" }, "Enter the key");
    main.replaceChildren(h("div", { class: "empty" }, h("h1", {}, "This server needs a key"), button));
    const typed = await askForKey("API key", "The admin key works too. It is kept until this tab closes.", error);
    if (typed) return key.set(typed);
    await new Promise((resolve) => (button.onclick = resolve));
    error = null;
  }
}

history.scrollRestoration = "manual";
addEventListener("hashchange", () => {
  if (!server) return;
  open();
  main.focus({ preventScroll: true });
  scrollTo(0, page.scrolled ?? 0);
});
addEventListener("resize", () => page?.update(server, traffic));
forget.onclick = () => {
  key.forget();
  location.reload();
};

for (;;) {
  if (!document.hidden || !server) await refresh().catch(reportError);
  else main.classList.add("stale");
  await new Promise((resolve) => {
    setTimeout(resolve, periodMs());
    document.onvisibilitychange = resolve;
  });
}
