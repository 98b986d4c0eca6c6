// The hit rate over time, above the prompt tokens of each step.

import { el, empty, sized, svg, titled } from "./dom.js";
import { clock, compact, counted, percent, spanName } from "./format.js";
import { tokenBar } from "./tokens.js";

const STEPS_PER_TICK = 12;

export function chart(steps, span) {
  const most = Math.max(...steps.map((step) => step.prompt_tokens));
  if (!most) {
    const advice = `Point a client at ${new URL("v1", location.href)} and the hit rate appears here.`;
    return empty(`No prompts in the last ${spanName(span)}`, advice);
  }
  const time = (step) => clock(step.time, span < 3600 ? "medium" : "short");
  const ticks = steps.filter((_, index) => index % STEPS_PER_TICK === STEPS_PER_TICK / 2);
  const column = (step) => {
    const hitRate = percent(step.cached_tokens, step.prompt_tokens);
    const traffic = `${counted(step.prompt_tokens, "token")} in ${counted(step.requests, "request")}`;
    const dot = step.prompt_tokens > 0 && sized(step.cached_tokens, step.prompt_tokens, el("b"));
    const parts = el("div.step", el("div", dot), tokenBar(step, most));
    return titled(`${time(step)}: ${hitRate} of ${traffic}`, parts);
  };
  return el(
    "div.chart",
    el(
      "div.axis.rates",
      ["100%", "75%", "50%", "25%", "0%"].map((text) => el("span", text)),
    ),
    el("div.axis.volumes", el("span", compact(most)), el("span", "tokens")),
    curve(steps),
    el("div.steps", steps.map(column)),
    el(
      "div.axis.times",
      ticks.map((step) => el("span", time(step))),
    ),
  );
}

/** A step without prompts has no hit rate, so the line passes over it. */
function curve(steps) {
  const points = steps
    .map((step, index) => [index + 0.5, 1 - step.cached_tokens / step.prompt_tokens])
    .filter(([, y]) => !Number.isNaN(y));
  const floor = [
    [points.at(-1)[0], 1],
    [points[0][0], 1],
  ];
  return svg(
    "svg",
    { viewBox: `0 0 ${steps.length} 1`, preserveAspectRatio: "none", "aria-hidden": true },
    ...[0, 0.25, 0.5, 0.75, 1].map((y) => svg("line", { x2: steps.length, y1: y, y2: y })),
    svg("polygon", { points: [...points, ...floor].join(" ") }),
    svg("polyline", { points: points.join(" ") }),
  );
}
