// Prompt tokens as a bar: those reused from each tier, and then those computed.

import { el, sized, titled } from "./dom.js";
import { byTier, count, percent, tierName } from "./format.js";

function parts({ reused, computed_tokens, lost_tokens }) {
  const again = Math.min(lost_tokens, computed_tokens); // the loss is an estimate
  return [
    ...byTier(reused).map(([tier, tokens]) => ({ color: tier, name: tierName(tier), tokens })),
    { color: "lost", name: "Computed again", tokens: again },
    { color: "computed", name: "Computed", tokens: computed_tokens - again },
  ].filter((part) => part.tokens);
}

/** `longest` is the number of tokens that would fill the bar. */
export function tokenBar(usage, longest) {
  const segment = ({ color, name, tokens }) =>
    titled(`${name}: ${count(tokens)} tokens`, sized(tokens, longest, el(`i.${color}`)));
  return el("div.bar", parts(usage).map(segment));
}

export function tokenLegend(usage) {
  const entry = ({ color, name, tokens }) =>
    el("li", el(`i.swatch.${color}`), name, el("span.muted", percent(tokens, usage.prompt_tokens)));
  return el("ul.legend", parts(usage).map(entry));
}
