// Shows each file in the box, and the chips of what is chosen. The server draws them: see webapp/page/box.py.
import { drawParts } from "./conversation.js";
import { $, $$, debounce, drawn, make, parse } from "./dom.js";
import { box, forServer, hasRange, NO_RANGE, read, textField, write } from "./draft.js";
import { markup } from "./options.js";
import { post, tab } from "./server.js";

const TYPING_MS = 250;
const RETRY_MS = 3000;

/**
 * @typedef {{html: string, selection: FileSelection, problem: string, isStill: boolean}} Preview
 * @typedef {{files: Preview[], chips: string, rangeIsForOthers?: boolean, problem?: string}} Previews
 */

/** The latest request. @type {{key: string, coming?: Promise<Previews>}} */
let latest = { key: "" };

/** Asks the server what it makes of the draft as it is now, and draws that. */
export function previews() {
  const { text, files, range } = read();
  const { conversation, updated } = tab.shown;
  const isNeeded = files.length || hasRange(range) || (text && $("#transcript :is(.files, .scan)"));
  const draft = { replaces: box.editing?.id, text, files: files.map(forServer), range };
  const asked = { conversation, updated, choice: tab.choice, ...draft };
  const key = JSON.stringify([isNeeded && asked, files.map((file) => file.key)]);
  if (key === latest.key) return latest.coming;
  const mine = (latest = { key, coming: null });
  $("#box").ariaBusy = "true";
  mine.coming = (isNeeded ? post("box", asked) : Promise.resolve({ files: [], chips: "" }))
    .catch((error) => ({ files: [], chips: "", problem: error.message }))
    .then((reply) => {
      if (latest === mine) draw(files, reply);
      return reply;
    });
  return mine.coming;
}

/** @param {BoxFile[]} files @param {Previews} reply */
function draw(files, reply) {
  $("#box").ariaBusy = "false";
  drawParts({ chips: reply.chips });
  files.forEach((file, number) => {
    const holder = holderOf(file);
    if (reply.problem) holder?.querySelector(".unread")?.replaceChildren(reply.problem);
    else if (holder) update(holder, reply.files[number].html);
  });
  if (!reply.problem) return;
  latest = { key: "" };
  debounce("previews", RETRY_MS, previews);
}

const holders = () => $$("#box .attachments > li");
const holderOf = (/** @type {BoxFile} */ file) => holders().find((holder) => holder.dataset.key === file.key);

/** The place in the box of the file whose preview holds an element. */
export const numberOf = (element) => holders().findIndex((holder) => holder.contains(element));

/** Gives each file an element of its own, in order. One that is in its place is not touched, so it keeps the focus. */
function arrange() {
  const list = $("#box .attachments");
  for (const holder of holders()) if (!box.files.some((file) => file.key === holder.dataset.key)) holder.remove();
  box.files.forEach((file, number) => {
    const holder = holderOf(file) ?? unread(file);
    if (list.children[number] !== holder) list.insertBefore(holder, list.children[number] ?? null);
  });
}

function unread(/** @type {BoxFile} */ file) {
  const holder = make("li", {}, parse(markup.unreadPreview));
  holder.dataset.key = file.key;
  holder.querySelector(".name").textContent = file.orig_name;
  return holder;
}

/** Keeps the focus, and leaves alone a field that is being typed in. @param {Element} holder @param {string} html */
function update(holder, html) {
  if (drawn.get(holder) === html) return;
  const old = holder.firstElementChild;
  const made = parse(html);
  const focused = $$("button, input", old).indexOf(document.activeElement);
  if (focused >= 0 && document.activeElement.matches("input")) {
    old.className = made.className;
    for (const part of [".open", ".chosen"]) old.querySelector(part).replaceWith(made.querySelector(part));
    drawn.delete(holder);
    return;
  }
  drawn.set(holder, html);
  old.replaceWith(made);
  $$("button, input", made)[focused]?.focus();
}

document.addEventListener("shardchat:draft", () => {
  const before = holders().map((holder) => holder.dataset.key);
  arrange();
  const isTyping =
    document.activeElement.matches("input, textarea") && `${before}` === `${box.files.map((file) => file.key)}`;
  $("#box").ariaBusy = "true";
  debounce("previews", isTyping ? TYPING_MS : 0, refresh);
});

/** A draft that has come back to what was last asked needs no request. */
export async function refresh() {
  const coming = previews();
  await coming;
  if (coming === latest.coming) $("#box").ariaBusy = "false";
}

/**
 * Changes the files in the box. A typed range first becomes their own selections, or else it would override those.
 * One that is for earlier files stays, unless `dropsRange`.
 * @param {(files: BoxFile[]) => BoxFile[]} change
 */
export async function changeFiles(change, dropsRange = false) {
  const asked = box.files;
  const settled = hasRange(read().range) ? await previews() : null;
  if (!settled || settled.problem || asked !== box.files) return write({ files: change(box.files) });
  const files = asked.map((file, number) => ({ ...file, selection: settled.files[number].selection }));
  write({ files: change(files), range: dropsRange || !settled.rangeIsForOthers ? NO_RANGE : undefined });
}

/** Adds parts of files, unless the box has just those already. @param {BoxFile[]} parts */
export async function addParts(parts) {
  const identity = ({ path, selection }) => JSON.stringify([path, selection]);
  const isRanged = parts.some(({ selection }) => selection.start || selection.end || selection.pages);
  const isNew = (part, files) => !files.some((file) => identity(file) === identity(part));
  await changeFiles((files) => [...files, ...parts.filter((part) => isNew(part, files))], isRanged);
  textField().focus();
}

/** @param {BoxFile[]} files @param {number} number @param {FileSelection} changes */
export function withSelection(files, number, changes) {
  return files.map((file, at) => (at === number ? { ...file, selection: { ...file.selection, ...changes } } : file));
}
