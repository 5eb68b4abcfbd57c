// What is typed: the question, its files, and From, To and Pages. Every change raises `shardchat:draft`.
import { drawParts } from "./conversation.js";
import { $, make, on } from "./dom.js";
import { words } from "./options.js";

/** @type {RangeFields} */
export const NO_RANGE = { start: "", end: "", pages: "" };
export const box = {
  /** @type {BoxFile[]} */
  files: [],
  /** @type {Edit} */
  editing: null,
};

export const textField = () => $("#box textarea");
export const rangeField = (/** @type {string} */ name) => $(`#box [data-range][name=${name}]`);
export const hasRange = (/** @type {RangeFields} */ range) => Object.values(range ?? {}).some((text) => text.trim());
export const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const announce = () => document.dispatchEvent(new Event("shardchat:draft"));

/** @returns {Draft} */
export function read() {
  const [start, end, pages] = Object.keys(NO_RANGE).map((name) => rangeField(name).value);
  return { text: textField().value, files: box.files, range: { start, end, pages } };
}

/** Sets the parts of the draft that are given. @param {Draft} draft */
export function write({ text, files, range }) {
  if (text !== undefined) textField().value = text;
  if (files) box.files = files.map((file) => ({ key: randomKey(), ...file }));
  if (range) for (const name in NO_RANGE) rangeField(name).value = range[name] ?? "";
  announce();
}

on("input", "#box textarea, #box [data-range]", announce);

/** @param {BoxFile} file @returns {DraftFile} */
export function forServer({ path, orig_name: name, selection }) {
  return { [path.startsWith("file:") ? "url" : "path"]: path, name, selection };
}

/** The files in the box, with those that an edit has set aside. @returns {BoxFile[]} */
export const heldFiles = () => [...box.files, ...(box.editing?.aside.files ?? [])];

/** @param {...Draft} drafts @returns {Draft} */
function joined(...drafts) {
  const texts = drafts.map((draft) => draft.text).filter((text) => text?.trim());
  return { text: texts.join("\n\n"), files: drafts.flatMap((draft) => draft.files ?? []) };
}

/** Puts a draft back in front of whatever has been typed since. @param {Draft} draft */
export function giveBack(draft) {
  const now = read();
  write({ ...joined(draft, now), range: hasRange(now.range) ? now.range : (draft.range ?? NO_RANGE) });
}

/** Takes a draft that has been sent out of the fields, and leaves what has been typed since. @param {Draft} sent */
export function takeOut(sent) {
  const now = read();
  const paths = new Set(sent.files?.map(({ path }) => path));
  const beginsWithIt = sent.text && `${now.text}\n\n`.startsWith(`${sent.text}\n\n`);
  write({
    text: beginsWithIt ? now.text.slice(sent.text.length + 2) : now.text,
    files: now.files.filter(({ path }) => !paths.has(path)),
    range: JSON.stringify(sent.range) === JSON.stringify(now.range) ? NO_RANGE : now.range,
  });
}

/** @param {Edit} edit */
export function setEditing(edit) {
  box.editing = edit;
  $("#editing").hidden = !edit;
  const aside = edit?.aside.text || edit?.aside.files.map((file) => file.orig_name).join(", ");
  const note = edit ? [words.editing, ...(aside ? [`${words.setAside} ${aside.slice(0, 200)}`] : [])] : [];
  drawParts({ "editing-note": note.map((line) => make("p", {}, line).outerHTML).join("") });
  announce();
}

/** @param {string} id @param {Draft} draft */
export function beginEdit(id, draft, original = draft) {
  endEdit();
  setEditing({ id, original, aside: read() });
  write(draft);
}

/** The draft comes back. What was changed in the message stays too, since it was typed. */
export function endEdit() {
  if (!box.editing) return;
  const { original, aside } = box.editing;
  const now = read();
  const added = now.files.filter((file) => !original.files.some(({ path }) => path === file.path));
  setEditing(null);
  write({ ...joined(aside, { text: now.text === original.text ? "" : now.text, files: added }), range: aside.range });
}
