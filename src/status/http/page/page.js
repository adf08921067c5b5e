// Asks the gateway once a second while the page is in view, and draws what it says.

import { delivery, planned, uplink } from "./delivery.js";
import { devices, remember } from "./devices.js";
import { html, patch, timeOf } from "./elements.js";
import { HistoryView } from "./history.js";
import { power } from "./power.js";
import { bar, problems, problemsOf, PROBLEMS_FOLD } from "./top.js";

const PAUSE_MS = 1000;
const TIMEOUT_MS = 8000;
// Without an answer for this long, the page says that it is not up to date.
const STALE_MS = 4000;

const main = document.querySelector("main");
const dialog = document.querySelector("dialog");

const state = {
  status: null,
  answeredMs: 0,
  // Why the status is not up to date: "late", "silent", "locked" or "refused". It is null if it is.
  trouble: "late",
  // The recent values of each point, for the sparklines.
  recent: new Map(),
  folds: new Set(restoreFolds()),
  // What has been typed into each device's search field.
  searches: new Map(),
};
const flows = new HistoryView(null, get, draw);
let plot = null;
let isAsking = false;
let timer;

async function get(path, timeoutMs) {
  // Not relative to the document's address, which fetch refuses if it holds a password.
  const url = new URL(path, location.origin + location.pathname);
  const abort = new AbortController();
  setTimeout(() => abort.abort(), timeoutMs);
  return fetch(url, { signal: abort.signal, headers: { "X-Requested-With": "fetch" } });
}

async function ask() {
  try {
    const response = await get("status.json", TIMEOUT_MS);
    if (!response.ok) return { 401: "locked", 403: "refused" }[response.status] ?? "silent";
    const [isFirst, status] = [state.status === null, await response.json()];
    Object.assign(state, { status, answeredMs: Date.now(), recent: remember(status, state.recent) });
    if (isFirst && status.problems.length > 0 && !state.folds.has("seen")) state.folds.add(PROBLEMS_FOLD);
    return null;
  } catch (error) {
    // A browser that prompts for a password holds the request back. The health check needs none.
    const runs = error.name === "AbortError" && await get("healthz", PAUSE_MS).then(it => it.ok, () => false);
    return runs ? "locked" : "silent";
  }
}

async function tick() {
  clearTimeout(timer);
  if (state.trouble === null && (document.hidden || Date.now() - state.answeredMs > STALE_MS)) state.trouble = "late";
  if (state.trouble !== null) drawInPlace();
  if (document.hidden) return;
  // A password that is known to be wrong is tried only now and then.
  timer = setTimeout(tick, state.trouble === "locked" ? 30 * PAUSE_MS : PAUSE_MS);
  if (isAsking) return;
  isAsking = true;
  state.trouble = await ask();
  isAsking = false;
  if (document.hidden) state.trouble ??= "late";
  if (state.trouble === null) [flows, plot].forEach(view => view?.follow(timeOf(state.status)));
  drawInPlace();
}

function page() {
  const { status } = state;
  return html("main", state.trouble ? "stale" : "",
    bar(state),
    problems(state),
    status && html("div", "facts",
      html("div", "cards wide", power(status.power), uplink(status, state.recent), flows.card(status.power), planned(status)),
      status.devices.length > 0 && html("h2", "", "Devices"),
      html("div", { class: "cards devices", "data-key": "devices" }, devices(state)),
      html("h2", { "data-key": "delivery" }, "Delivery"),
      html("div", { class: "cards wide", "data-key": "delivery" }, delivery(status)),
      html("footer", "",
        html("p", "", `ampgate ${status.version} · run ${status.run}`),
        html("a", { href: "status.json" }, "JSON"), " · ", html("a", { href: "metrics" }, "metrics"))));
}

const problemList = () => main.querySelector(".problems .all");

function draw() {
  patch(main, page());
  const list = problemList();
  main.querySelector(".problems").classList.toggle("cut", list?.scrollHeight > list?.clientHeight + 1);
  patch(dialog, html("dialog", { "aria-label": "A point's history" }, plot?.card()));
  const isWell = state.trouble === null && problemsOf(state).length === 0;
  document.title = `${isWell || document.hidden ? "" : "⚠ "}${state.status?.gateway ?? "ampgate"}`;
}

// Draws, and keeps what the reader is looking at where it is.
function drawInPlace() {
  // The open list keeps its height while it is in view, and scrolls if more problems come.
  const list = problemList();
  const box = list?.getBoundingClientRect();
  if (list) list.style.height = box.bottom > 0 ? `${box.height}px` : "";
  const anchor = scrollY > 0 && [...main.querySelectorAll(".card")].find(it => it.getBoundingClientRect().bottom > innerHeight / 2);
  const before = anchor && anchor.getBoundingClientRect().top;
  draw();
  const moved = anchor?.isConnected ? anchor.getBoundingClientRect().top - before : 0;
  if (Math.abs(moved) >= 1) scrollBy(0, moved);
}

// A browser may forbid storage, and the folds then last only until a reload.
function restoreFolds() {
  try {
    return JSON.parse(sessionStorage.getItem("folds")) ?? [];
  } catch {
    return [];
  }
}

const viewAt = element => (dialog.contains(element) ? plot : flows);

const ACTIONS = {
  plot: ({ dataset: { device, message, point } }) => {
    const { values } = state.status.devices.find(it => it.name === device);
    plot = new HistoryView({ device, ...values.find(it => it.message === message && it.point === point) }, get, draw);
    plot.follow(timeOf(state.status));
    draw();
    dialog.showModal();
  },
  close: () => dialog.close(),
  step: button => viewAt(button).step(Number(button.dataset.by)),
  zoom: button => viewAt(button).zoom(button.dataset.to),
  problems: () => {
    main.querySelector(".problems > details").open = true;
    problemList()?.style.removeProperty("height");
    draw();
    scrollTo(0, 0);
  },
};

document.addEventListener("click", ({ target }) => {
  const button = target.closest("[data-action]");
  if (button) ACTIONS[button.dataset.action](button);
  else if (target === dialog) dialog.close();
});
document.addEventListener("toggle", ({ target }) => {
  if (target.localName !== "details") return;
  state.folds[target.open ? "add" : "delete"](target.dataset.key);
  draw();
  sessionStorage.setItem("folds", JSON.stringify([...state.folds.add("seen")]));
}, true);
document.addEventListener("input", ({ target }) => {
  state.searches.set(target.dataset.device, target.value);
  draw();
});
for (const type of ["pointerdown", "pointermove"]) {
  document.addEventListener(type, ({ target, clientX }) => {
    const box = target.closest?.(".canvas")?.getBoundingClientRect();
    viewAt(target)?.point(box ? (clientX - box.left) / box.width : null);
  });
}
dialog.addEventListener("close", () => (plot = null));
document.addEventListener("visibilitychange", tick);
tick();
