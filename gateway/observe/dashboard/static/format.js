// How numbers, and the gateway's names for things, are written.

const TIERS = { pool: "Pool", ram: "RAM", disk: "Disk", file: "Slot file", upstream: "Upstream" };
const CAUSES = {
  new_text: ["New text", "The next part of a cached prompt"],
  first_seen: ["First seen", "This gateway has no record of it"],
  evicted: ["Evicted", "Cached once, then dropped for space"],
  placed_elsewhere: ["Placed elsewhere", "The backend that had it was too busy"],
  no_checkpoint: ["No checkpoint", "Cached, but the model could not resume there"],
  diverged: ["Diverged", "The client changed earlier text"],
  cache_off: ["Cache off", "Reuse was turned off for the request"],
};
const REASONS = {
  digits_changed: "only digits changed, as with a clock",
  tools_reordered: "the tools were reordered",
  thinking_removed: "thinking was removed",
  oldest_dropped: "the oldest message was dropped",
  edited: "the text was edited",
};
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const tierName = (tier) => TIERS[tier] ?? tier;
export const causeName = (cause) => CAUSES[cause]?.[0] ?? cause;
export const causeMeaning = (cause) => CAUSES[cause]?.[1] ?? "";
export const reasonText = (reason) => REASONS[reason] ?? reason;
/** No cache could have spared these tokens. */
export const isUnavoidable = (cause) => cause === "new_text" || cause === "first_seen";

export const count = (number) => Math.round(number).toLocaleString("en");
export const compact = (number) => (number < 10_000 ? count(number) : COMPACT.format(number));
export const counted = (number, noun) => `${compact(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");

export function duration(seconds) {
  if (seconds >= 5400) return `${(seconds / 3600).toFixed(1)} h`;
  if (seconds >= 600) return `${Math.round(seconds / 60)} min`;
  if (seconds >= 100 || !seconds) return `${Math.round(seconds)} s`;
  return seconds >= 1 ? `${seconds.toFixed(1)} s` : `${Math.round(seconds * 1000)} ms`;
}

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(number || 1) / 10), BYTE_UNITS.length - 1);
  const amount = number / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${BYTE_UNITS[power]}`;
}

export const spanName = (seconds) =>
  seconds < 3600 ? `${seconds / 60} min` : `${seconds / 3600} h`;

export function clock(epochSeconds, timeStyle = "medium") {
  return new Date(epochSeconds * 1000).toLocaleTimeString("en", { timeStyle, hourCycle: "h23" });
}

/** The tiers in `reused` with their tokens, nearest first. */
export function byTier(reused) {
  return Object.keys(TIERS)
    .filter((tier) => reused[tier])
    .map((tier) => [tier, reused[tier]]);
}
