// Puts the HTML that the server sends into the page, and leaves alone what has not changed.
import { $, drawn, fill, make, onRedraw, parse, sayIn } from "./dom.js";
import { markup } from "./options.js";
import { scroll } from "./scroll.js";

/** The HTML that each `data-part` is to hold. Gradio may make its element anew at any time. */
const parts = new Map();
export const place = (/** @type {string} */ name) => $(`[data-part=${name}]`);

function fillParts() {
  const isPreviewing = $("#planned .fits");
  for (const [name, html] of parts) fill(place(name), name === "in-use" && isPreviewing ? "" : html);
}
onRedraw(fillParts);

/** @param {Record<string, string>} changed */
export function drawParts(changed) {
  for (const [name, html] of Object.entries(changed)) parts.set(name, html);
  fillParts();
}

export function drawWelcome(/** @type {string} */ html) {
  if (!place("transcript").querySelector(".welcome")) place("transcript").innerHTML = html;
}

/**
 * Replaces the messages from number `first` on. One that is as it was keeps its element, so its video goes on playing.
 * @param {string} conversation @param {number} first @param {string[]} entries
 */
export function drawEntries(conversation, first, entries) {
  if (place("transcript").firstElementChild?.dataset.conversation !== conversation) {
    place("transcript").replaceChildren(make("div", { className: "entries" }));
    place("transcript").firstElementChild.dataset.conversation = conversation;
    scroll.isFollowing = true;
  }
  const list = place("transcript").firstElementChild;
  entries.forEach((html, number) => {
    const old = list.children[first + number];
    if (old && drawn.get(old) === html) return;
    const made = parse(html);
    drawn.set(made, html);
    // Reasoning that the reader has unfolded stays so, also as an answer goes from being written to being stored.
    const fold = made.querySelector(".reasoning");
    if (fold) fold.open = Boolean((old ?? place("live")).querySelector(".reasoning[open]"));
    if (old) old.replaceWith(made);
    else list.append(made);
  });
  while (list.children.length > first + entries.length) list.lastChild.remove();
}

export function setUpLive() {
  place("live").replaceChildren(
    ...["writing-place", "below", "refusal"].map((className) => make("div", { className })),
  );
}

let tailLength = 0; // the nodes of the block that is still being written

/**
 * The answer that is being written: finished blocks are added once, and only the last is replaced.
 * @param {{below: string, tail: string, blocks: string[], thoughts: string[]} & SideBySide | null} writing
 */
export function drawWriting(writing, isNew = false) {
  const holder = $("#live .writing-place");
  if (!holder) return;
  const below = writing?.beside ? "" : (writing?.below ?? "");
  $("#live .below").classList.toggle("entry", Boolean(below));
  fill($("#live .below"), below);
  holder.classList.toggle("paired", Boolean(writing?.beside));
  if (!writing || isNew) holder.replaceChildren();
  const hasNews = writing?.tail || writing?.blocks.length || writing?.thoughts.length || writing?.beside;
  if (!writing || (writing.below && !hasNews && !holder.firstChild)) return;
  if (!holder.firstChild) {
    const text = make("div", { className: "answer", dir: "auto" });
    holder.append(make("article", { className: "entry assistant writing" }, text));
    tailLength = 0;
  }
  const answer = holder.querySelector(".answer");
  if (writing.by) drawSideBySide(holder, writing);
  if (writing.thoughts.length) {
    if (!holder.querySelector(".reasoning")) answer.before(parse(markup.reasoning));
    holder.querySelector(".reasoning > div").append(writing.thoughts.join(""));
  }
  if (!writing.blocks.length && drawn.get(answer) === writing.tail) return;
  for (; tailLength; tailLength--) answer.lastChild.remove();
  answer.insertAdjacentHTML("beforeend", writing.blocks.join(""));
  const tail = make("template", { innerHTML: writing.tail }).content;
  tailLength = tail.childNodes.length;
  answer.append(tail);
  drawn.set(answer, writing.tail);
}

/**
 * Names the model that is writing, and puts any other version next to its answer.
 * @param {Element} holder @param {{below: string} & SideBySide} writing
 */
function drawSideBySide(holder, { by, beside, isFirst, below }) {
  const own = holder.firstElementChild;
  if (!own.querySelector(".by")) {
    own.prepend(make("p", { className: "by" }));
    own.append(make("div"));
  }
  fill(own.firstElementChild, by);
  if (!beside) return;
  fill(own.lastElementChild, below);
  if (!own.nextSibling) own.after(make("article", { className: `entry assistant${isFirst ? "" : " first"}` }));
  fill(own.nextElementSibling, beside);
}

/** Under the conversation. An empty message clears it. */
export function showProblem(/** @type {string} */ message) {
  sayIn($("#live .refusal"), message);
  scroll.isFollowing ||= Boolean(message);
}
