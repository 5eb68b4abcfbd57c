// Finds the moments of some footage that a text names. A time goes with the camera and the date that are said with it,
// and names no moment if that camera recorded nothing then.
import { indexAt, timeOfDay } from "./times.js";

const TIMES =
  /(?<![\w:.])(?:(\d{1,2}:\d\d:\d\d|\d{1,3}:\d\d)(\.\d+)?(?![\d:])|(\d+(?:\.\d+)?) ?(?:s\b|sec(?:ond)?s?\b|秒))/g;
const MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const MONTH = `(${MONTHS.join("|")})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\\b`;
const DAY_OF_MONTH = "(\\d\\d?)(?:st|nd|rd|th)?\\b(?!:)";
const DATES = new RegExp(
  `(?:\\d{4}[-/]|(?=\\d\\d?月))(\\d\\d?)[-/月](\\d\\d?)|\\b${MONTH}\\.? ${DAY_OF_MONTH}|(?<![\\w:])${DAY_OF_MONTH} (?:of )?${MONTH}`,
  "gi",
);
const SENTENCES = /[.!?](?=\s+\P{Ll})|[\n。！？]/gu;
const CLAUSES = /[,;，；]|\b(?:and|but|while|then)\b/g;
const CAMERA = "camera|cam\\b|摄像|相机|监控";
const DAY = 86400;

/**
 * @typedef {Segment & {clock: string, camera?: string, file?: string}} Recording
 * @typedef {{files: Recording[], matches?: Segment[], windows?: (Segment & {still: boolean})[]}} Footage
 * @typedef {{index: number, value: string, isPlain?: boolean}} Mention `isPlain` where the word "camera" goes with it.
 * @typedef {{value?: string, isCertain?: boolean}} Meant
 */

/** Each time in the text that was recorded, with its `time` on the timeline. @param {string} text @param {Footage} footage */
export function momentsIn(text, footage) {
  const [cameras, dates] = [camerasIn(text, footage.files), datesIn(text)];
  const moments = [...text.matchAll(TIMES)].map((match) => {
    const { index } = match;
    const time = onTimeline(match, meant(text, index, cameras), meant(text, index, dates), footage);
    return { index, written: match[0], time };
  });
  return moments.filter(({ time }) => time !== undefined);
}

/** A camera goes by its whole name, or by a part between slashes. @returns {Mention[]} */
function camerasIn(/** @type {string} */ text, /** @type {Recording[]} */ files) {
  const cameras = new Set(files.map(({ camera }) => camera).filter(Boolean));
  const names = [...cameras].flatMap((camera) => [camera, ...camera.split("/")]);
  if (!names.length) return [];
  const patterns = [...new Set(names)]
    .sort((one, other) => other.length - one.length)
    .map((name) => name.replace(/[.*+?^${}()|[\]\\]/g, "\\$&").replace(/[-_ ]/g, "[-_ ]"));
  const named = new RegExp(
    `((?:${CAMERA}) ?)?(?<![a-z\\d:])(${patterns.join("|")})(?![a-z\\d]|:\\d)( ?(?:${CAMERA}))?`,
    "gi",
  );
  const mentions = [...text.matchAll(named)].map(({ index, 1: before, 2: value, 3: after }) => {
    return { index, value, isPlain: Boolean(before || after) };
  });
  return mentions.filter(({ value, isPlain }) => isPlain || !/^(\d+|[a-z])$/i.test(value)); // "2 cars", "a car"
}

/** Each value is a month and a day, as in 12-25. @returns {Mention[]} */
function datesIn(/** @type {string} */ text) {
  return [...text.matchAll(DATES)].map((match) => {
    const [, number, dayByNumber, nameBefore, dayAfter, dayBefore, nameAfter] = match;
    const month = number ?? MONTHS.indexOf((nameBefore ?? nameAfter).toLowerCase()) + 1;
    const parts = [month, dayByNumber ?? dayAfter ?? dayBefore];
    return { index: match.index, value: parts.map((part) => String(part).padStart(2, "0")).join("-") };
  });
}

/** The start and the end of the stretch around an index that no match of `borders` cuts. */
function around(/** @type {string} */ text, /** @type {number} */ index, /** @type {RegExp} */ borders) {
  const places = [...text.matchAll(borders)].map((match) => match.index);
  return [places.findLast((at) => at < index) ?? 0, places.find((at) => at > index) ?? text.length];
}

/**
 * The mention that goes with the time at an index: one in its clause, or else in its sentence. One from further up,
 * as in a heading, is not certain.
 * @param {string} text @param {number} index @param {Mention[]} mentions @returns {Meant}
 */
function meant(text, index, mentions) {
  if (!mentions.length) return {};
  const [start, end] = around(text, index, SENTENCES);
  const [clauseStart, clauseEnd] = around(text, index, CLAUSES);
  let near = mentions.filter((one) => start <= one.index && one.index < end);
  if (!near.length) return { value: mentions.findLast((one) => one.index < index)?.value };
  const isTimeFirst = start + text.slice(start).search(TIMES) < near[0].index;
  near = preferring(near, (one) => clauseStart <= one.index && one.index < clauseEnd);
  near = preferring(near, (one) => one.isPlain);
  const [before, after] = [near.findLast((one) => one.index < index), near.find((one) => one.index > index)];
  return { value: (isTimeFirst ? (after ?? before) : (before ?? after)).value, isCertain: true };
}

/** The items that pass a test, or all if none does. @template Item @param {Item[]} items @param {(item: Item) => unknown} test */
function preferring(items, test) {
  return items.some(test) ? items.filter(test) : items;
}

/** @template Item @param {Item[]} items @param {Meant} said @param {(item: Item) => boolean} fits */
function narrowed(items, said, fits) {
  if (!said.value) return items;
  return said.isCertain ? items.filter(fits) : preferring(items, fits);
}

const isOfCamera = (/** @type {Recording} */ file, /** @type {string} */ name) => {
  const plain = (text) => `/${text.toLowerCase().replace(/[-_]/g, " ")}/`;
  return plain(file.camera).includes(plain(name));
};

/**
 * 8:20:30 is first tried as a time of day, and 8:20 first as minutes and seconds.
 * @param {RegExpMatchArray} match @param {Meant} camera @param {Meant} date @param {Footage} footage
 */
function onTimeline(match, camera, date, footage) {
  const [, written, fraction, seconds] = match;
  const [before, after] = [match.input.slice(0, match.index), match.input.slice(match.index + match[0].length)];
  const parts = (written ?? seconds).split(":").map(Number);
  const total = parts.reduce((sum, part) => 60 * sum + part) + Number(fraction ?? 0);
  const { files } = footage;
  const named = files.filter(({ file }) => file && before.endsWith(`${file} at `));
  const inFile = named.find(({ start, end }) => total < end - start); // as a scan writes it: "a.mp4 at 0:05"
  if (inFile) return inFile.start + total;

  const holder = files[indexAt(files, total)] ?? (total <= files.at(-1).end ? files.at(-1) : null);
  const elapsed = holder && (!camera.isCertain || isOfCamera(holder, camera.value)) ? total : undefined;
  if (!written) return elapsed;
  let clock = parts.length === 3 ? total : 60 * total;
  const half = after.match(/^ ?([ap])\.?m\b/i)?.[1].toLowerCase() ?? (/(下午|晚上) ?$/.test(before) ? "p" : "");
  if (half) clock = (clock % (DAY / 2)) + (half === "p" ? DAY / 2 : 0);
  const byClock = atTimeOfDay(clock, camera, date, footage);
  if (half) return byClock;
  if (parts.length === 2) return elapsed ?? byClock;
  return byClock ?? (isWithinFootage(clock, written, files) ? undefined : elapsed);
}

const secondsOfDay = (/** @type {string} */ clock) => Date.parse(`1970-01-01T${timeOfDay(clock, 0)}Z`) / 1000;

/** Whether a time of day lies between the first frame and the last, where the footage has times of day. */
function isWithinFootage(
  /** @type {number} */ seconds,
  /** @type {string} */ written,
  /** @type {Recording[]} */ files,
) {
  const stamp = (clock) =>
    Date.parse(`${clock.includes("T") ? "" : "2000-01-01T"}${timeOfDay(clock, 0, true)}Z`.replace(" ", "T"));
  const timed = files.filter(({ clock }) => clock).map((file) => ({ ...file, at: stamp(file.clock) / 1000 }));
  if (!timed.length) return false;
  const first = timed.reduce((earliest, file) => (file.at < earliest.at ? file : earliest));
  const length = Math.max(...timed.map(({ at, start, end }) => at + end - start)) - first.at;
  if (length >= DAY) return /^\d\d/.test(written); // every time is within it, but only one of day is written 08:20:30
  return (seconds - secondsOfDay(first.clock) + DAY) % DAY < length;
}

/**
 * Of several recordings that hold a time of day, one in which something was found or happens is meant.
 * @param {number} seconds @param {Meant} camera @param {Meant} date @param {Footage} footage
 */
function atTimeOfDay(seconds, camera, date, { files, matches = [], windows = [] }) {
  if (seconds >= DAY) return undefined;
  let held = files
    .filter(({ clock }) => clock)
    .map((file) => ({ file, into: (seconds - secondsOfDay(file.clock) + DAY) % DAY }))
    .filter(({ file, into }) => into < file.end - file.start);
  const isOfDate = ({ file, into }) =>
    !file.clock.includes("T") || timeOfDay(file.clock, into, true).includes(`-${date.value} `);
  held = narrowed(held, camera, ({ file }) => isOfCamera(file, camera.value));
  held = narrowed(held, date, isOfDate);
  let times = held.map(({ file, into }) => file.start + into);
  for (const stretches of [matches, windows.filter(({ still }) => !still)])
    times = preferring(times, (time) => stretches.some(({ start, end }) => start < time + 1 && time < end));
  return times[0];
}
