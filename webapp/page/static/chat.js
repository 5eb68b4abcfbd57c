// One tab. The stored conversation is the truth: the tab sends actions, and keeps looking at what is stored.
import { begin, foundLate } from "./attempts.js";
import { drawEntries, drawParts, drawWelcome, drawWriting, showProblem } from "./conversation.js";
import { $, make, on, save, signal } from "./dom.js";
import * as draft from "./draft.js";
import { followDefaults, ownSettings } from "./generation.js";
import { gradio, markup, options, words } from "./options.js";
import { drawAccount } from "./people.js";
import { linkTimes } from "./links.js";
import { takeBoxKey } from "./prefetch.js";
import { keepDraft } from "./reload.js";
import { scroll } from "./scroll.js";
import { post, request, tab, unseen } from "./server.js";
import { drawScans } from "./timeline.js";
import { drawTitles, titles } from "./titles.js";
import { act } from "./tools.js";

const WRITING_MS = 100;
const IDLE_MS = 1500;
const HIDDEN_MS = 30000;

/**
 * The question that this tab sent, until its answer has ended.
 * @type {{typed: Draft, undo: string, edit: Edit, isRetry: boolean, answer?: string, isStopped?: boolean}}
 */
let asking = null;
let loaded = null; // tells one load of a model from the next
let timer;
let looks = 0;
let lookedAtEverything = 0;

export async function look(everything = true) {
  clearTimeout(timer);
  const mine = ++looks;
  let hasFailed = false;
  try {
    if (tab.visitor === null) await greet();
    await takeOutWhatArrived();
    const { conversation, updated, prefix, writing, settled, thoughts } = tab.shown;
    const had = { conversation, updated, prefix, writing, settled, thoughts, titles };
    const seen = await post("look", { ...had, everything, hidden: document.hidden });
    if (mine !== looks) return;
    if (seen.refusal && seen.head === asking?.answer) return takeBack(seen.refusal);
    draw(seen);
  } catch (error) {
    if (mine !== looks) return;
    drawParts({
      status: make("p", { role: "status" }, make("i", { className: "dot failed" }), error.message).outerHTML,
    });
    hasFailed = true;
  }
  if (everything || hasFailed) lookedAtEverything = Date.now();
  const pause = document.hidden ? HIDDEN_MS : tab.shown.writing && !hasFailed ? WRITING_MS : IDLE_MS;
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
    const { conversation, updated = 0, prefix = {}, head = "", title = "" } = seen;
    if (title !== shown.title) draft.withFields((fields) => (fields.title = title)); // else someone may be typing another
    Object.assign(shown, { conversation, updated, prefix, head, title });
    if (conversation) drawEntries(conversation, seen.first, seen.entries);
    else drawWelcome(seen.welcome);
    drawScans(conversation);
    linkTimes();
    const address = new URL(location.href);
    if (conversation) address.searchParams.set("c", conversation);
    else address.searchParams.delete("c");
    if (address.href !== location.href) history.replaceState(null, "", address);
  }
  const isNew = (seen.writing?.id ?? "") !== shown.writing;
  shown.settled = (isNew ? 0 : shown.settled) + (seen.writing?.blocks.length ?? 0);
  shown.thoughts = (isNew ? 0 : shown.thoughts) + (seen.writing?.thoughts.length ?? 0);
  shown.writing = seen.writing?.id ?? "";
  if (asking?.answer && asking.answer !== shown.writing) asking = null;
  if (seen.writing || !asking) drawWriting(seen.writing, isNew);
  markBusy();
  if (seen.titles) drawTitles(seen.titles);
  if (!seen.parts) return;
  drawParts(seen.parts);
  if (loaded !== null && seen.loaded !== loaded) signal("loaded");
  loaded = seen.loaded;
  followDefaults(seen.defaults);
}

const isBusy = () => Boolean(asking || tab.shown.writing);
const markBusy = () => document.body.classList.toggle("busy", isBusy());

/**
 * If the question is refused, `typed` goes back into the fields, and `undo` is the action that takes it out again.
 * @param {string} kind @param {object} fields @param {Fields["generation"]} generation @param {Draft} typed
 */
async function ask(kind, fields, generation, typed, undo = "undo") {
  asking = { typed, undo, edit: kind === "send" ? draft.box.editing : null, isRetry: kind === "retry" };
  const [mine, begunIn] = [asking, tab.shown];
  const boxKey = kind === "send" ? takeBoxKey() : undefined;
  if (mine.edit) draft.setEditing(null);
  showProblem("");
  markBusy();
  scroll.isFollowing = true;
  if (typed.files?.length) drawWriting({ below: markup.decoding, tail: "", blocks: [], thoughts: [] }, true);
  try {
    const begun = await begin(kind, { ...typed.range, ...fields }, ownSettings(generation), typed, boxKey);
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
  const { answer, typed, undo, edit, isRetry } = asking;
  asking = null;
  try {
    const returned = await request(undo, { target: answer });
    if (edit) await draft.beginEdit(edit.id, returned, edit.original);
    else draft.giveBack(isRetry ? typed : returned);
    showProblem(refusal);
  } catch {
    // It stays in the conversation, with its error and a Retry button.
  }
  look();
}

export function send() {
  draft.withFields((fields) => {
    const { box, range, generation } = fields;
    if (isBusy() || (!box.text?.trim() && !box.files.length)) return;
    Object.assign(fields, { box: { text: "", files: [] }, range: draft.NO_RANGE });
    $(gradio.files).value = ""; // else choosing the same file again would do nothing
    const question = { text: box.text ?? "", files: box.files.map(draft.forServer), target: draft.box.editing?.id };
    ask("send", question, generation, { ...box, range });
  });
}

export function example(/** @type {number} */ number) {
  draft.withFields(({ generation }) => isBusy() || ask("example", { target: String(number) }, generation, {}));
}

function retry(/** @type {string} */ target) {
  draft.withFields((fields) => {
    if (isBusy()) return;
    const { range, generation } = fields;
    fields.range = draft.NO_RANGE;
    ask("retry", { target }, generation, { range }, draft.hasRange(range) ? "undo" : "drop");
  });
}

export function stop() {
  if (asking && !asking.answer) asking.isStopped = true;
  else act("stop");
}

function leave(/** @type {string} */ conversation) {
  if (conversation) navigator.sendBeacon(`${options.root}/page/act`, JSON.stringify({ kind: "leave", conversation }));
}

/** With no `conversation`, it begins a new one. */
export function open(/** @type {string} */ conversation) {
  if (conversation && conversation === tab.shown.conversation) return;
  $("#transcript .private")?.remove();
  leave(tab.shown.conversation);
  [tab.shown, asking] = [{ ...unseen(conversation), title: null }, null];
  draft.withFields((fields) => {
    draft.endEdit(fields);
    if (!fields.box.files.length) fields.range = draft.NO_RANGE; // it was for the files of the other conversation
  });
  showProblem("");
  drawWriting(null);
  look();
}

/** @param {"edit" | "undo"} kind @param {string} target */
async function intoTheBox(kind, target) {
  const returned = await act(kind, { target });
  if (!returned) return;
  if (kind === "edit") await draft.beginEdit(target, returned);
  else await draft.withFields(draft.endEdit).then(() => draft.giveBack(returned));
  $(gradio.text).focus();
}

export const cancelEdit = () => void draft.withFields(draft.endEdit);

export async function rename(/** @type {string} */ text) {
  if (await act("rename", { text })) Object.assign(tab.shown, { title: null, updated: 0 });
  look();
}

export async function remove() {
  const files = draft.heldFiles().map(draft.forServer);
  if (confirm(words.delete) && (await act("delete", { files }))) open("");
}

export async function exportAs(/** @type {string} */ target) {
  const file = await act("export", { target });
  if (file) save(file.name, file.text);
}

const EVENTS = {
  select: open,
  retry,
  edit: (target) => intoTheBox("edit", target),
  undo: (target) => intoTheBox("undo", target),
  show: (target) => act("show", { target }),
};
on("click", "button[data-event]", ({ dataset }) => EVENTS[dataset.event](dataset.value));
addEventListener("pagehide", () => leave(tab.shown.conversation));
