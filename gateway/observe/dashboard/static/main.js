// Polls the gateway, asks for a key where it needs one, and hands the data to the panels.

import { backends } from "./backends.js";
import { causes } from "./causes.js";
import { chart } from "./chart.js";
import { el } from "./dom.js";
import { spanName } from "./format.js";
import { requests } from "./requests.js";
import { summary } from "./summary.js";

const POLL_MS = 1500;
const TIMEOUT_MS = 10_000;
const KEY_ITEM = "warmslot-key";

const find = (selector) => document.querySelector(selector);
const drawn = new Map();
let span = null; // the gateway picks the first
let polls = new AbortController();

/** Starts over, so that a late answer for another key or span is never drawn. */
async function poll() {
  polls.abort();
  const { signal } = (polls = new AbortController());
  while (!signal.aborted && !document.hidden) {
    const answer = await ask(signal).catch(() => null);
    if (signal.aborted) return;
    if (answer?.status === 401 || answer?.status === 403) return askForKey(answer.body.error);
    if (answer?.status === 200) show(answer.body);
    setStatus(answer?.status === 200 ? "Live" : "Reconnecting");
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

async function ask(signal) {
  const key = sessionStorage.getItem(KEY_ITEM);
  const response = await fetch(span ? `dashboard/data?span=${span}` : "dashboard/data", {
    headers: key ? { "x-api-key": key } : {}, // leaves Authorization to a proxy's own login
    signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
  });
  return { status: response.status, body: await response.json() };
}

function show(data) {
  span = data.span;
  setLocked(false);
  draw("#spans", spanButtons, data.spans, span);
  draw("#summary", summary, data.totals, data.queued);
  draw("#chart", chart, data.steps, span);
  draw("#backends", backends, data.backends);
  draw("#causes", causes, data.causes);
  draw("#requests", requests, data.recent);
}

/** A panel whose data is unchanged is left alone, which keeps selections and tooltips. */
function draw(selector, panel, ...data) {
  const version = JSON.stringify(data);
  if (drawn.get(selector) === version) return;
  drawn.set(selector, version);
  find(selector).replaceChildren(...[panel(...data)].flat());
}

function spanButtons(spans, chosen) {
  return spans.map((seconds) => {
    const button = el("button", spanName(seconds));
    button.setAttribute("aria-pressed", seconds === chosen);
    button.addEventListener("click", () => {
      span = seconds;
      poll();
    });
    return button;
  });
}

function askForKey(error) {
  find("#refusal").textContent = sessionStorage.getItem(KEY_ITEM) ? error.message : "";
  sessionStorage.removeItem(KEY_ITEM);
  polls.abort();
  setStatus("Locked");
  setLocked(true);
  find("#key").focus();
}

function setLocked(isLocked) {
  find("#unlock").hidden = !isLocked;
  find("main").hidden = find("#spans").hidden = isLocked;
}

function setStatus(status) {
  if (document.body.dataset.status === status) return;
  document.body.dataset.status = find("#status").textContent = status;
}

find("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, find("#key").value.trim());
  event.target.reset();
  poll();
});
document.addEventListener("visibilitychange", poll);
poll();
