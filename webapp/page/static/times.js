// Times as the page writes them.

/** As 1:02:03. @param {number} seconds */
export function formatTime(seconds) {
  const [whole, two] = [Math.floor(seconds), (number) => String(number).padStart(2, "0")];
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}

/** As 1:02:03.5, to the millisecond. It is empty for no time. @param {number} [seconds] */
export function exactTime(seconds) {
  if (typeof seconds !== "number") return "";
  const rounded = Number(seconds.toFixed(3));
  return formatTime(rounded) + (String(rounded).match(/\.\d+/)?.[0] ?? "");
}

/**
 * So many seconds after a file's `clock`, or "" if that is not known. The date comes only if the clock has one.
 * @param {string} clock @param {number} seconds
 */
export function timeOfDay(clock, seconds, withDate = false) {
  if (!clock) return "";
  const hasDate = clock.includes("T");
  const shown = clock.replace(/[-+]\d\d:\d\d$/, ""); // without an offset from UTC
  const moment = Date.parse(`${hasDate ? "" : "2000-01-01T"}${shown}Z`) + Math.round(1000 * seconds);
  return new Date(moment)
    .toISOString()
    .replace("T", " ")
    .slice(withDate && hasDate ? 0 : 11, 19);
}

/** The index of the first that ends after `time`. @param {Segment[]} segments In order. @param {number} time */
export function indexAt(segments, time) {
  let [low, high] = [0, segments.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (segments[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}
