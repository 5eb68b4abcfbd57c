// Makes each time in an answer a link that plays from there. It is a time in the videos or the scan that came last.
import { $$, make, on } from "./dom.js";
import { phrase } from "./options.js";
import { play } from "./player.js";
import { scanViews } from "./timeline.js";
import { indexAt, timeOfDay } from "./times.js";

const TIMES =
  /(?<![\w:.])(?:(\d{1,2}:\d\d:\d\d|\d{1,3}:\d\d)(\.\d+)?(?![\d:])|(\d+(?:\.\d+)?) ?(?:s\b|sec(?:ond)?s?\b|秒))/g;
const DAY = 86400;
/** The first node of each answer that has its links. An answer that is drawn again gets another. */
const linked = new WeakSet();

/** @typedef {{files: {start: number, end: number, clock: string}[], playFrom: (time: number) => void}} Footage */

export function linkTimes() {
  /** @type {Footage} */
  let footage = null;
  for (const entry of $$(".entries > .entry")) {
    footage = footageIn(entry) ?? footage;
    const answer = entry.querySelector(".answer");
    if (!answer?.firstChild || linked.has(answer.firstChild) || !footage?.files.length) continue;
    const texts = document.createTreeWalker(answer, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (texts.nextNode())
      if (!texts.currentNode.parentElement.closest("a, code, math")) nodes.push(texts.currentNode);
    for (const node of nodes) addLinks(node, footage);
    linked.add(answer.firstChild);
  }
}

/** @returns {Footage} */
function footageIn(/** @type {any} */ entry) {
  const scan = scanViews.get(entry.querySelector("[data-scan]")?.dataset.scan);
  if (scan) return { files: scan.found.files, playFrom: (time) => scan.goTo(time) };
  const files = $$(".files video", entry).map((video) => {
    const { offset, duration, clock } = video.dataset;
    return { start: Number(offset), end: Number(offset) + Number(duration), clock, id: video.id };
  });
  if (!files.length) return null;
  const playFrom = (time) => {
    const file = files[indexAt(files, time)] ?? files.at(-1);
    play(/** @type {any} */ (document.getElementById(file.id)), time - file.start);
  };
  return { files, playFrom };
}

function addLinks(/** @type {any} */ node, /** @type {Footage} */ footage) {
  for (const found of [...node.data.matchAll(TIMES)].reverse()) {
    const time = onTimeline(found, footage.files);
    if (time === undefined) continue;
    const written = node.splitText(found.index);
    written.splitText(found[0].length);
    const title = phrase("playFrom", { time: found[0] });
    written.replaceWith(make("a", { className: "time", href: "#", title, go: () => footage.playFrom(time) }, found[0]));
  }
}

/**
 * 8:20:30 is first tried as a time of day, and 8:20 first as minutes and seconds.
 * @param {RegExpMatchArray} match
 * @param {Footage["files"]} files
 */
function onTimeline([, written, fraction, seconds], files) {
  const parts = (written ?? seconds).split(":").map(Number);
  const total = parts.reduce((sum, part) => 60 * sum + part) + Number(fraction ?? 0);
  const elapsed = total <= files.at(-1).end ? total : undefined;
  if (!written) return elapsed;
  return parts.length === 3 ? (atTimeOfDay(total, files) ?? elapsed) : (elapsed ?? atTimeOfDay(60 * total, files));
}

function atTimeOfDay(/** @type {number} */ seconds, /** @type {Footage["files"]} */ files) {
  for (const { start, end, clock } of files) {
    if (!clock) continue;
    const begins = Date.parse(`1970-01-01T${timeOfDay(clock, 0)}Z`) / 1000;
    const into = (seconds - begins + DAY) % DAY;
    if (seconds < DAY && into < end - start) return start + into;
  }
}

document.addEventListener("shardchat:found", linkTimes);
on("click", "a.time", (link, click) => {
  click.preventDefault();
  link.go();
});
