// Makes each time in an answer a link that plays from there. It is a time in the videos or the scan that came last.
import { $$, make, on } from "./dom.js";
import { momentsIn } from "./moments.js";
import { phrase } from "./options.js";
import { play } from "./player.js";
import { scanViews } from "./timeline.js";
import { indexAt } from "./times.js";

const LINES = "li, tr, p, h1, h2, h3, h4, h5, h6";
/** The first node of each answer that has its links. An answer that is drawn again gets another. */
const linked = new WeakSet();

/** @typedef {import("./moments.js").Footage & {playFrom: (time: number) => void}} Footage */

export function linkTimes() {
  /** @type {Footage} */
  let footage = null;
  for (const entry of $$(".entries > .entry")) {
    footage = footageIn(entry) ?? footage;
    const answer = entry.querySelector(".answer");
    if (!answer?.firstChild || linked.has(answer.firstChild) || !footage?.files.length) continue;
    addLinks(answer, footage);
    linked.add(answer.firstChild);
  }
}

/** @returns {Footage} */
function footageIn(/** @type {any} */ entry) {
  const scan = scanViews.get(entry.querySelector("[data-scan]")?.dataset.scan);
  if (scan) return { ...scan.found, playFrom: (time) => scan.goTo(time) };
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

/** An answer's text, with a line for each paragraph, item or row, and where each of its nodes begins in that. */
function textOf(/** @type {Element} */ answer) {
  const walker = document.createTreeWalker(answer, NodeFilter.SHOW_TEXT);
  const nodes = [];
  let text = "";
  let line = null;
  while (walker.nextNode()) {
    const node = /** @type {Text} */ (walker.currentNode);
    const own = node.parentElement.closest(LINES);
    if (own !== line) text += "\n";
    line = own;
    nodes.push({ node, at: text.length });
    text += own?.matches("tr") ? node.data.replaceAll("\n", " ") : node.data;
  }
  return { text, nodes };
}

function addLinks(/** @type {Element} */ answer, /** @type {Footage} */ footage) {
  const { text, nodes } = textOf(answer);
  for (const { index, written, time } of momentsIn(text, footage).reverse()) {
    const { node, at } = nodes.findLast((one) => one.at <= index);
    if (index - at + written.length > node.length || node.parentElement.closest("a, code, math")) continue;
    const own = node.splitText(index - at);
    own.splitText(written.length);
    const title = phrase("playFrom", { time: written });
    own.replaceWith(make("a", { className: "time", href: "#", title, go: () => footage.playFrom(time) }, written));
  }
}

document.addEventListener("shardchat:found", linkTimes);
on("click", "a.time", (link, click) => {
  click.preventDefault();
  link.go();
});
