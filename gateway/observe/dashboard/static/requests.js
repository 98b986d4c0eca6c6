// A row for each recent request: what was reused, what was computed, and why.

import { el, empty, titled } from "./dom.js";
import * as format from "./format.js";
import { tokenBar } from "./tokens.js";

const HEADINGS = ["Time", "Key", "Model", "Prompt", "Reused", "First token", "Cause"];
const CLIENT_WENT_AWAY = 499;

const withoutOwner = (model) => model.replace(/^[\w.-]+\//, "");

export function requests(records) {
  if (!records.length) return empty("No requests yet", "They appear here as they finish.");
  const longest = Math.max(...records.map((record) => record.prompt_tokens));
  return el(
    "table",
    el(
      "thead",
      el(
        "tr",
        HEADINGS.map((heading) => el("th", heading)),
      ),
    ),
    el(
      "tbody",
      records.map((record) => row(record, longest)),
    ),
  );
}

function row(record, longest) {
  const { cached_tokens: cached, prompt_tokens: prompt, first_token_seconds: wait } = record;
  const slot = record.slot !== null && `slot ${record.slot}`;
  const whereItRan = [record.model, record.backend, slot].filter(Boolean).join(", ");
  return el(
    "tr",
    titled(`Request ${record.id}`, el("td.time.muted", format.clock(record.time))),
    titled(record.key, el("td.key", record.key)),
    titled(whereItRan, el("td.model.muted", withoutOwner(record.model))),
    el("td.prompt", prompt > 0 && tokenBar(record, longest)),
    el(
      "td.reused",
      prompt > 0 && [format.count(cached), el("span.muted", ` / ${format.count(prompt)}`)],
    ),
    el("td.wait", wait !== null && format.duration(wait)),
    el("td.cause", outcome(record)),
  );
}

function outcome({ status, route, cause, changed, reason, lost_seconds }) {
  if (status === CLIENT_WENT_AWAY) return el("span.tag", "Client left");
  if (status >= 400) return [el("span.tag.costly", `Error ${status}`), el("span.muted", route)];
  if (!cause) return el("span.muted", route);
  return [
    el(format.isUnavoidable(cause) ? "span.tag" : "span.tag.costly", format.causeName(cause)),
    lost_seconds > 0 && el("span.loss", `${format.duration(lost_seconds)} lost`),
    changed && el("p.muted", el("code", changed), `: ${format.reasonText(reason)}`),
  ];
}
