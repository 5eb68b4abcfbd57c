// What is typed: the box, From, To and Pages, and the title. All of it is read and changed through `withFields`.
import { drawParts } from "./conversation.js";
import { $, make, signal } from "./dom.js";
import { gradio, options, words } from "./options.js";

/** @type {RangeFields} */
export const NO_RANGE = { start: "", end: "", pages: "" };
const waitingForFields = [];

export const box = {
  /** As Gradio last gave them, for the moments when there is no time to ask it. @type {BoxFile[]} */
  files: [],
  /** @type {Edit} */
  editing: null,
};

const rangeField = (/** @type {string} */ name) => $(`#range [name=${name}], #tools .tools [name=${name}]`);
export const hasRange = (/** @type {RangeFields} */ range) => Object.values(range ?? {}).some((text) => text.trim());

/** @returns {RangeFields} */
export function typedRange() {
  const [start, end, pages] = Object.keys(NO_RANGE).map((name) => rangeField(name)?.value ?? "");
  return { start, end, pages };
}

/**
 * Has `change` read or alter the fields in one step, so that nothing typed meanwhile is written over.
 * @template Result @param {(fields: Fields) => Result} change @returns {Promise<Result>}
 */
export function withFields(change) {
  return new Promise((resolve) => {
    waitingForFields.push((fields) => resolve(change(fields)));
    signal("fields");
  });
}

/** Gradio calls it with its controls' values, and puts back what it returns. */
export function changeFields(message, title, ...generation) {
  const [before, range] = [{ box: message ?? { text: "", files: [] }, title }, typedRange()];
  const typed = Object.fromEntries(options.generation.map((name, number) => [name, generation[number]]));
  const fields = { ...before, range, generation: { ...typed } };
  for (const change of waitingForFields.splice(0)) change(fields);
  if (fields.range !== range) for (const name in NO_RANGE) rangeField(name).value = fields.range[name] ?? "";
  noteFiles(fields.box);
  const changes = (old, now) =>
    Object.keys(old).map((name) => (now[name] === old[name] ? gradio.unchanged : now[name]));
  return [...changes(before, fields), ...changes(typed, fields.generation)];
}

/** @param {Fields["box"]} message */
export function noteFiles(message) {
  box.files = message?.files ?? [];
  document.dispatchEvent(new Event("shardchat:draft"));
}

/** @param {BoxFile} file @returns {DraftFile} */
export function forServer({ path, orig_name: name, selection }) {
  return { [path.startsWith("file:") ? "url" : "path"]: path, name, selection };
}

/** The files in the box, with those that an edit has set aside. @returns {BoxFile[]} */
export const heldFiles = () => [...box.files, ...(box.editing?.aside.files ?? [])];

/** @param {...Draft} drafts @returns {Fields["box"]} */
export function joined(...drafts) {
  const texts = drafts.map((draft) => draft.text).filter((text) => text?.trim());
  return { text: texts.join("\n\n"), files: drafts.flatMap((draft) => draft.files ?? []) };
}

/** Puts a draft back in front of whatever has been typed since. @param {Draft} draft */
export function giveBack(draft) {
  return withFields((fields) => {
    if (draft.text || draft.files?.length) fields.box = joined(draft, fields.box);
    if (!hasRange(fields.range)) fields.range = draft.range ?? NO_RANGE;
  });
}

/** Takes a draft that has been sent out of the fields, and leaves what has been typed since. @param {Draft} sent */
export function takeOut({ text: sentText, files: sentFiles = [], range }) {
  return withFields((fields) => {
    const [typed, paths] = [fields.box.text ?? "", new Set(sentFiles.map(({ path }) => path))];
    const text = sentText && `${typed}\n\n`.startsWith(`${sentText}\n\n`) ? typed.slice(sentText.length + 2) : typed;
    fields.box = { text, files: fields.box.files.filter(({ path }) => !paths.has(path)) };
    if (JSON.stringify(range) === JSON.stringify(fields.range)) fields.range = NO_RANGE;
    $(gradio.files).value = ""; // else choosing the same file again would do nothing
  });
}

/** @param {Edit} edit */
export function setEditing(edit) {
  box.editing = edit;
  document.body.classList.toggle("editing", Boolean(edit));
  const aside = edit?.aside.text || edit?.aside.files.map((file) => file.orig_name).join(", ");
  const note = edit ? [words.editing, ...(aside ? [`${words.setAside} ${aside.slice(0, 200)}`] : [])] : [];
  drawParts({ "editing-note": note.map((line) => make("p", {}, line).outerHTML).join("") });
}

/** @param {string} id @param {Draft} draft */
export function beginEdit(id, draft, original = draft) {
  return withFields((fields) => {
    endEdit(fields);
    setEditing({ id, original, aside: { ...joined(fields.box), range: fields.range } });
    Object.assign(fields, { box: joined(draft), range: draft.range });
  });
}

/** The draft comes back. What was changed in the message stays too, since it was typed. @param {Fields} fields */
export function endEdit(fields) {
  if (!box.editing) return;
  const { original, aside } = box.editing;
  const added = fields.box.files.filter((file) => !original.files.some(({ path }) => path === file.path));
  const changes = { text: fields.box.text === original.text ? "" : fields.box.text, files: added };
  Object.assign(fields, { box: joined(aside, changes), range: aside.range });
  setEditing(null);
}
