// The computed tokens of the chosen span, by cause.

import { el, empty, sized } from "./dom.js";
import * as format from "./format.js";

export function causes(listed) {
  if (!listed.length) return empty("Nothing computed", "Each miss is explained here.");
  const ranked = listed.toSorted((a, b) => b.computed_tokens - a.computed_tokens);
  return el(
    "ul.causes",
    ranked.map((entry) => row(entry, ranked[0].computed_tokens)),
  );
}

function row({ cause, reason, requests, computed_tokens, lost_seconds }, most) {
  const color = format.isUnavoidable(cause) ? "computed" : "lost";
  const meaning = reason ? format.reasonText(reason) : format.causeMeaning(cause);
  return el(
    "li",
    el("p", el("strong", format.causeName(cause)), format.counted(computed_tokens, "token")),
    el("div.bar", sized(computed_tokens, most, el(`i.${color}`))),
    el(
      "p.muted",
      el("span.meaning", meaning),
      el(
        "span",
        lost_seconds > 0 && [el("span.loss", `${format.duration(lost_seconds)} lost`), " in "],
        format.counted(requests, "request"),
      ),
    ),
  );
}
