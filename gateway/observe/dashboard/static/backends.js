// A tile for each backend: its slots, and how full its tiers are.

import { el, empty, sized, titled } from "./dom.js";
import { bytes, compact, count, tierName } from "./format.js";

export function backends(listed) {
  return listed.length
    ? listed.map((one) => (one.state ? absent(one) : tile(one)))
    : empty("No backends yet", "The models are loading.");
}

const STATES = { stopped: "Not loaded", starting: "Loading", stopping: "Saving its cache" };

function absent({ name, state, problem }) {
  const isFailed = state === "failed";
  return el(
    isFailed ? "article.backend.down" : "article.backend",
    el("div.title", el("h3", name)),
    isFailed ? el("p.problem", `Failed to load: ${problem}`) : el("p.muted", STATES[state]),
  );
}

function tile({ name, problem, kind, model, team, speed, context, slots, tiers, advice }) {
  const about = [model, kind === "llama-server" && kind, team && `reserved for ${team}`];
  const busy = slots?.filter((slot) => slot.is_busy).length;
  const load = slots?.length
    ? `${busy} of ${slots.length} busy${speed ? ` · ${compact(speed)} prompt tokens/s` : ""}`
    : "";
  return el(
    slots ? "article.backend" : "article.backend.down",
    el(
      "div.title",
      el("h3", name),
      el("span.muted.about", about.filter(Boolean).join(" · ")),
      el("span.muted", load),
    ),
    !slots && el("p.problem", problem ? `Down: ${problem}` : "Being checked after a failure"),
    slots &&
      el(
        "div.slots",
        slots.map((slot) => cell(slot, context)),
      ),
    tiers && el("div.tiers", tiers.map(gauge)),
    slots && kind !== "worker" && el("p.muted", "Estimated from what this gateway sent there."),
    Boolean(advice) && el("p.advice", advice),
  );
}

function cell({ is_busy, tokens }, context) {
  const fill = tokens > 0 && sized(tokens, context, el("i"));
  const title = `${is_busy ? "Busy" : "Idle"}: ${count(tokens)} of ${count(context)} tokens`;
  return titled(title, el(is_busy ? "div.slot.busy" : "div.slot", fill));
}

function gauge({ tier, bytes: used, budget }) {
  return el(
    "div",
    el("p", tierName(tier), el("span.muted", `${bytes(used)} / ${bytes(budget)}`)),
    el("div.bar", used > 0 && sized(used, budget, el(`i.${tier}`))),
  );
}
