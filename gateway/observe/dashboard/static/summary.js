// The headline figures of the chosen span.

import { el } from "./dom.js";
import { compact, duration, percent } from "./format.js";
import { tokenBar, tokenLegend } from "./tokens.js";

export function summary(totals, queued) {
  const { cached_tokens: cached, prompt_tokens: prompt } = totals;
  const figure = (name, value) => el("div", el("dt", name), el("dd", value));
  return [
    el("h2", "Hit rate"),
    el("p.headline", percent(cached, prompt)),
    el("p.muted", `${compact(cached)} of ${compact(prompt)} prompt tokens reused`),
    tokenBar(totals, prompt),
    tokenLegend(totals),
    el(
      "dl.figures",
      figure("Time saved", duration(totals.saved_seconds)),
      figure("Time lost", duration(totals.lost_seconds)),
      figure("Requests", compact(totals.requests)),
      figure("Queued", compact(queued)),
    ),
  ];
}
