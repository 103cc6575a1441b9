// Numbers and times, for people to read.

const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const short = (number) => brief.format(Number(number.toFixed(2)));
export const whole = (number) => number.toLocaleString("en");
export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds > 0 && seconds < 0.001) return "<1 ms";
  return seconds < 0.9995 ? `${Math.round(seconds * 1000)} ms` : `${short(seconds)} s`;
}

/** Spells out a duration in ISO 8601, such as P1DT12H. Ours have no months. */
export function span(text) {
  const units = { Y: "year", D: "day", H: "hour", M: "minute", S: "second" };
  const parts = [...text.matchAll(/([\d.]+)([YDHMS])/g)];
  return parts.map(([, number, unit]) => count(Number(number), units[unit])).join(" ");
}

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${short(size / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}`;
}

export const clock = (seconds) =>
  new Date(seconds * 1000).toLocaleTimeString([], { hourCycle: "h23" });

export const date = (text) =>
  new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export const TIERS = { slot: "Slot", host: "Memory", disk: "Disk", store: "Blob store" };
