// Puts the HTML that the server sends into the page, and leaves alone what has not changed.
const parts = {}; // the HTML that each `data-part` is to hold
const drawn = new WeakMap(); // by element
const place = (name) => $(`[data-part=${name}]`);

function paragraph(text, attributes = {}) {
  const element = Object.assign(document.createElement("p"), { textContent: text });
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function fill(element, html) {
  if (element && drawn.get(element) !== html) drawn.set(element, (element.innerHTML = html));
}

function drawParts() {
  const isPreviewing = $("#planned .summary, #planned .problem");
  for (const [name, html] of Object.entries(parts)) fill(place(name), name === "in-use" && isPreviewing ? "" : html);
}
new MutationObserver(drawParts).observe(document.body, { childList: true, subtree: true });

function drawPart(name, html) {
  parts[name] = html;
  drawParts();
}

function drawWelcome(html) {
  if (!place("transcript").querySelector(".welcome")) place("transcript").innerHTML = html;
}

// A message that is as it was keeps its element, so that a video in it goes on playing.
function drawEntries(conversation, entries) {
  if (place("transcript").firstChild?.dataset.conversation !== conversation) {
    place("transcript").innerHTML = `<div class="entries" data-conversation="${conversation}"></div>`;
    following = true;
  }
  const list = place("transcript").firstChild;
  entries.forEach((html, number) => {
    const old = list.children[number];
    if (old && drawn.get(old) === html) return;
    const made = Object.assign(document.createElement("template"), { innerHTML: html }).content.firstChild;
    drawn.set(made, html);
    // Reasoning that the reader has unfolded stays so, also as an answer goes from being written to being stored.
    const fold = made.querySelector(".reasoning");
    if (fold) fold.open = Boolean((old ?? place("live")).querySelector(".reasoning[open]"));
    old ? old.replaceWith(made) : list.append(made);
  });
  while (list.children.length > entries.length) list.lastChild.remove();
}

function setUpLive() {
  place("live").innerHTML = '<div class="writing-place"></div><div class="below"></div><div class="refusal"></div>';
  for (const element of [place("transcript"), place("live"), $("#scroller")]) sizes.observe(element);
}

// The answer that is being written: finished blocks are added once, and only the last is replaced.
let tailLength = 0;

function drawWriting(writing, isNew) {
  const holder = $("#live .writing-place");
  fill($("#live .below"), writing?.below ? `<div class="entry">${writing.below}</div>` : "");
  if (!writing || isNew) holder.replaceChildren();
  const hasNews = writing?.tail || writing?.blocks.length || writing?.thoughts.length;
  if (!writing || (writing.below && !hasNews && !holder.firstChild)) return;
  if (!holder.firstChild) {
    holder.innerHTML = '<article class="entry assistant writing"><div class="answer" dir="auto"></div></article>';
    tailLength = 0;
  }
  const answer = holder.querySelector(".answer");
  if (writing.thoughts.length) {
    if (!holder.querySelector(".reasoning")) answer.insertAdjacentHTML("beforebegin", options.reasoning);
    holder.querySelector(".reasoning > div").append(writing.thoughts.join(""));
  }
  if (!writing.blocks.length && drawn.get(answer) === writing.tail) return;
  for (; tailLength; tailLength--) answer.lastChild.remove();
  answer.insertAdjacentHTML("beforeend", writing.blocks.join(""));
  const tail = Object.assign(document.createElement("template"), { innerHTML: writing.tail }).content;
  tailLength = tail.childNodes.length;
  answer.append(tail);
  drawn.set(answer, writing.tail);
}

function showProblem(message) {
  $("#live .refusal")?.replaceChildren(...(message ? [paragraph(message, { class: "problem", role: "alert" })] : []));
  following ||= Boolean(message);
}
