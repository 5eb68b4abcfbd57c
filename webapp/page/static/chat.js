// One tab. The stored conversation is the truth: the tab sends actions, and keeps looking at what is stored.
import { begin, foundLate } from "./attempts.js";
import { drawEntries, drawParts, drawWelcome, drawWriting, showProblem } from "./conversation.js";
import { $, make, on, signal } from "./dom.js";
import * as draft from "./draft.js";
import { followDefaults, settingsTyped } from "./generation.js";
import { markup, options } from "./options.js";
import { makeRoomForChat } from "./layout.js";
import { drawAccount } from "./people.js";
import { linkTimes } from "./links.js";
import { setChoice } from "./models.js";
import { takeBoxKey } from "./prefetch.js";
import { refresh } from "./previews.js";
import { keepDraft } from "./reload.js";
import { scroll } from "./scroll.js";
import { post, request, tab, unseen } from "./server.js";
import { drawScans } from "./timeline.js";
import { drawTitles, titles } from "./titles.js";
import { act } from "./tools.js";
import { uploadsDone } from "./uploads.js";

const WRITING_MS = 100;
const IDLE_MS = 1500;
const HIDDEN_MS = 30000;
const TAB = draft.randomKey();

/**
 * The question that this tab sent, until its answer has ended.
 * @type {{edit: Edit, isRetry: boolean, isCompared: boolean, answer?: string, isStopped?: boolean}}
 */
let asking = null;
let loaded = null; // tells one load of a model from the next
let timer;
let wasCutOff = false; // whether the last look failed
let looks = 0;
let lookedAtEverything = 0;

export async function look(everything = true) {
  clearTimeout(timer);
  const mine = ++looks;
  try {
    if (tab.visitor === null) await greet();
    await takeOutWhatArrived();
    const { conversation, updated, prefix, offered, writing, settled, thoughts } = tab.shown;
    const had = { conversation, updated, prefix, offered, writing, settled, thoughts, titles, choice: tab.choice };
    const seen = await post("look", { ...had, tab: TAB, everything, hidden: document.hidden });
    if (mine !== looks) return;
    if (wasCutOff) showProblem("");
    wasCutOff = false;
    if (seen.refusal && seen.head === asking?.answer && !asking.isCompared) return takeBack(seen.refusal);
    draw(seen);
  } catch (error) {
    if (mine !== looks) return;
    drawParts({
      status: make("p", { role: "status" }, make("i", { className: "dot failed" }), error.message).outerHTML,
    });
    wasCutOff = true;
  }
  if (everything || wasCutOff) lookedAtEverything = Date.now();
  const pause = document.hidden ? HIDDEN_MS : tab.shown.writing && !wasCutOff ? WRITING_MS : IDLE_MS;
  timer = setTimeout(() => look(Date.now() - lookedAtEverything >= IDLE_MS - WRITING_MS), pause);
}

async function greet() {
  const tag = await drawAccount();
  if (tab.visitor !== null) return;
  tab.visitor = tag;
  keepDraft();
}

/** A question that was given back as unsent leaves the box again, once the server is found to have it. */
async function takeOutWhatArrived() {
  const found = await foundLate();
  if (!found) return;
  if (tab.shown.conversation === found.conversation) tab.shown.conversation = found.begunIn;
  const { editing } = draft.box;
  draft.takeOut(found.draft);
  if (editing && found.content.includes(`"${editing.id}"`)) {
    draft.setEditing(null);
    draft.giveBack(editing.aside);
  }
  $("#scan-dialog").close();
  showProblem("");
}

function draw(seen) {
  const { shown } = tab;
  if ("conversation" in seen) {
    const { conversation, updated = 0, prefix = {}, head = "", offered = "" } = seen;
    Object.assign(shown, { conversation, updated, prefix, head, offered });
    if (conversation) drawEntries(conversation, seen.first, seen.entries);
    else drawWelcome(seen.welcome);
    drawScans(conversation);
    linkTimes();
    refresh();
    if (addressOf(conversation) !== location.href) history.replaceState(null, "", addressOf(conversation));
  }
  const isNew = (seen.writing?.id ?? "") !== shown.writing;
  shown.settled = (isNew ? 0 : shown.settled) + (seen.writing?.blocks.length ?? 0);
  shown.thoughts = (isNew ? 0 : shown.thoughts) + (seen.writing?.thoughts.length ?? 0);
  shown.writing = seen.writing?.id ?? "";
  if (asking?.answer && asking.answer !== shown.writing) asking = null;
  if (seen.writing || !asking) drawWriting(seen.writing, isNew);
  markBusy();
  if (seen.choice) setChoice(seen.choice);
  if (seen.titles) drawTitles(seen.titles);
  if (!seen.parts) return;
  drawParts(seen.parts);
  if (loaded !== null && seen.loaded !== loaded) {
    signal("loaded");
    if (seen.loaded) showProblem(""); // it was said of another model, or of having none
  }
  loaded = seen.loaded;
  followDefaults(seen.defaults);
}

const isBusy = () => Boolean(asking || tab.shown.writing);

/** Stop takes the place of Send, and so its focus too. */
function markBusy() {
  const hasFocus = document.activeElement.matches("#box .go");
  document.body.classList.toggle("busy", isBusy());
  if (hasFocus) $(`#box [data-event=${isBusy() ? "stop" : "send"}]`).focus();
}

/**
 * If the question is refused, `typed` goes back into the box.
 * @param {string} kind @param {object} fields @param {Draft} typed
 */
async function ask(kind, fields, typed = {}) {
  const isRetry = kind === "retry";
  const isCompared = !isRetry && tab.choice.compared !== null; // then one model's refusal leaves the other's answer
  asking = { edit: kind === "send" ? draft.box.editing : null, isRetry, isCompared };
  const [mine, begunIn] = [asking, tab.shown];
  const boxKey = kind === "send" ? takeBoxKey() : undefined;
  if (mine.edit) draft.setEditing(null);
  showProblem("");
  markBusy();
  scroll.isFollowing = true;
  if (typed.files?.length) drawWriting({ below: markup.decoding, tail: "", blocks: [], thoughts: [] }, true);
  try {
    const begun = await begin(kind, fields, await settingsTyped(), typed, boxKey);
    if (mine.edit) draft.giveBack(mine.edit.aside);
    if (mine.isStopped) request("stop", begun).catch(() => {});
    if (tab.shown === begunIn) [mine.answer, tab.shown.conversation] = [begun.answer, begun.conversation];
    else leave(begun.conversation);
  } catch (error) {
    if (asking === mine) asking = null;
    if (mine.edit && tab.shown === begunIn) draft.setEditing(mine.edit);
    else if (mine.edit) draft.giveBack(mine.edit.aside);
    drawWriting(null);
    draft.giveBack(typed);
    showProblem(error.message);
    markBusy();
  }
  look();
}

/** The model refused this tab's question, so the conversation goes back to what it was, and the question to the box. */
async function takeBack(/** @type {string} */ refusal) {
  const { answer, edit, isRetry } = asking;
  asking = null;
  try {
    const returned = await request(isRetry ? "drop" : "undo", { target: answer });
    if (edit) draft.beginEdit(edit.id, returned, edit.original);
    else draft.giveBack(returned);
    showProblem(refusal);
  } catch {
    // It stays in the conversation, with its error and a Retry button.
  }
  look();
}

/** Files that are still on their way go with the question. */
async function send() {
  if (isBusy() || !(await uploadsDone())) return;
  const typed = draft.read();
  if (isBusy() || (!typed.text.trim() && !typed.files.length)) return;
  draft.write({ text: "", files: [], range: draft.NO_RANGE });
  const files = typed.files.map(draft.forServer);
  ask("send", { text: typed.text, files, ...typed.range, target: draft.box.editing?.id }, typed);
}

function stop() {
  if (asking && !asking.answer) asking.isStopped = true;
  else act("stop");
}

function leave(/** @type {string} */ conversation) {
  const body = JSON.stringify({ kind: "leave", conversation, tab: TAB });
  if (conversation) navigator.sendBeacon(`${options.root}/page/act`, body);
}

/** With no `conversation`, it begins a new one. Back then leads to the one that was on show. */
export function open(/** @type {string} */ conversation, isFromHistory = false) {
  makeRoomForChat();
  if (conversation && conversation === tab.shown.conversation) return;
  if (!isFromHistory && tab.shown.conversation) history.pushState(null, "", addressOf(conversation));
  $("#transcript .private")?.remove();
  leave(tab.shown.conversation);
  tab.shown = unseen(conversation);
  asking = null;
  draft.endEdit();
  if (!draft.box.files.length) draft.write({ range: draft.NO_RANGE }); // it was for the other conversation's files
  showProblem("");
  drawWriting(null);
  look();
}

function addressOf(/** @type {string} */ conversation) {
  const address = new URL(location.href);
  if (conversation) address.searchParams.set("c", conversation);
  else address.searchParams.delete("c");
  return address.href;
}

/** @param {"edit" | "undo"} kind @param {string} target */
async function intoTheBox(kind, target) {
  const returned = await act(kind, { target });
  if (!returned) return;
  if (kind === "edit") draft.beginEdit(target, returned);
  else {
    draft.endEdit();
    draft.giveBack(returned);
  }
  draft.textField().focus();
}

const EVENTS = {
  send,
  stop,
  select: (conversation) => open(conversation),
  example: (target) => isBusy() || ask("example", { target }),
  retry: (target) => isBusy() || ask("retry", { target }),
  edit: (target) => intoTheBox("edit", target),
  undo: (target) => intoTheBox("undo", target),
  show: (target) => act("show", { target }),
  pair: (target) => act("pair", { target }),
};
on("click", "button[data-event]", ({ dataset }) => EVENTS[dataset.event](dataset.value));
on("change", "select[data-retry]", (field) => {
  if (field.selectedIndex && !isBusy()) ask("retry", { target: field.dataset.retry, retry_with: field.value });
  field.selectedIndex = 0;
});

// The second click of a double click would land on whatever took the button's place, as Stop does Send's.
document.addEventListener(
  "click",
  (click) => {
    const changing = "[data-event]:not([data-event=show]), [data-preview=remove], .chip button";
    if (click.detail > 1 && click.target instanceof Element && click.target.closest(changing)) click.stopPropagation();
  },
  { capture: true },
);

// Safari has ended a composition by the time of its Enter, whose key code still tells.
on("keydown", "#box :is(textarea, input)", (_, key) => {
  if (key.key !== "Enter" || key.shiftKey || key.isComposing || key.keyCode === 229) return;
  key.preventDefault();
  if (key.target === draft.textField()) send();
  else draft.textField().focus();
});

// An error is about the draft as it was.
on("input", "#box", () => showProblem(""));
on("click", "[data-preview=remove], .chip button, [data-tool=cancelEdit]", () => showProblem(""));

addEventListener("popstate", () => open(new URLSearchParams(location.search).get("c") ?? "", true));
addEventListener("pagehide", () => leave(tab.shown.conversation));
