// Gives each file in the box a preview, with its selection as chips. The server draws them: see webapp/page/box.py.
import { drawParts } from "./conversation.js";
import { $, $$, debounce, drawn, on, onRedraw, parse } from "./dom.js";
import { box, forServer, hasRange, NO_RANGE, typedRange, withFields } from "./draft.js";
import { gradio, markup } from "./options.js";
import { post, tab } from "./server.js";

const TYPING_MS = 250;

/** @typedef {{files: {html: string, selection: FileSelection, problem: string}[], chip: string, problem?: string}} Previews */

/** The latest request, and its reply once that has come. @type {{key: string, coming?: Promise<Previews>, reply?: Previews}} */
let latest = { key: "" };
/** By path, so that a file keeps its preview while the server is asked again. */
const known = new Map();

/** What the server says of the fields as they are now. */
export function previews() {
  const [files, range] = [box.files, typedRange()];
  const where = hasRange(range)
    ? { conversation: tab.shown.conversation, replaces: box.editing?.id, head: tab.shown.head }
    : {};
  const asked = { files: files.map(forServer), range, ...where };
  const key = JSON.stringify(asked);
  if (key === latest.key) return latest.coming;
  const mine = (latest = { key, coming: null, reply: null });
  const isEmpty = !files.length && !hasRange(range);
  if (!files.length) known.clear();
  mine.coming = (isEmpty ? Promise.resolve({ files: [], chip: "" }) : post("box", asked))
    .catch((error) => ({ files: [], chip: "", problem: error.message }))
    .then((reply) => {
      mine.reply = reply;
      if (latest !== mine) return reply;
      reply.files.forEach(({ html }, number) => known.set(files[number].path, html));
      if (reply.problem) setTimeout(() => latest === mine && (latest = { key: "" }) && drawPreviews(), 3000);
      drawParts({ "typed-range": reply.chip });
      drawPreviews();
      return reply;
    });
  return mine.coming;
}

function drawPreviews() {
  previews();
  $$(gradio.attachments).forEach((holder, number) => {
    const file = box.files[number];
    if (!file) return;
    const html = latest.reply?.files[number]?.html ?? known.get(file.path);
    const [old, state] = [holder.querySelector(".preview"), html ?? `${file.orig_name} ${latest.reply?.problem}`];
    if (old && drawn.get(old) === state) return;
    const made = html ? parse(html) : unread(file);
    if (!old) holder.prepend(made);
    drawn.set(old ? update(old, made) : made, state);
  });
}

function unread(/** @type {BoxFile} */ file) {
  const made = parse(markup.unreadPreview);
  made.querySelector(".name").textContent = file.orig_name;
  if (latest.reply?.problem) made.querySelector(".picture").textContent = made.title = latest.reply.problem;
  return made;
}

/** Keeps the focus, and leaves alone a field that is being typed in. Returns the element that is then in the page. */
function update(old, made) {
  const focused = $$("button, input", old).indexOf(document.activeElement);
  if (old.contains(document.activeElement) && document.activeElement.matches("input")) {
    old.className = made.className;
    old.querySelector(".open").replaceWith(made.querySelector(".open"));
    return old;
  }
  old.replaceWith(made);
  $$("button, input", made)[focused]?.focus();
  return made;
}

onRedraw(drawPreviews);
document.addEventListener("shardchat:draft", drawPreviews);
on("input", "#range input, #tools .tools input", () => debounce("previews", TYPING_MS, drawPreviews));

/**
 * Changes the files in the box. A typed range first becomes their own selections, or else it would override those.
 * One that is for earlier files stays, unless `dropsRange`.
 * @param {(files: BoxFile[]) => BoxFile[]} change
 */
export async function changeFiles(change, dropsRange = false) {
  const settled = hasRange(typedRange()) ? await previews() : null;
  await withFields((fields) => {
    let { files } = fields.box;
    if (settled?.files.length === files.length && !settled.problem) {
      files = files.map((file, number) => ({ ...file, selection: settled.files[number].selection }));
      if (dropsRange || !settled.chip) fields.range = NO_RANGE;
    }
    fields.box = { ...fields.box, files: change(files) };
  });
}

/** Adds parts of files, unless the box has just those already. @param {BoxFile[]} parts */
export async function addParts(parts) {
  const identity = ({ path, selection }) => JSON.stringify([path, selection]);
  const isRanged = parts.some(({ selection }) => selection.start || selection.end || selection.pages);
  const isNew = (part, files) => !files.some((file) => identity(file) === identity(part));
  await changeFiles((files) => [...files, ...parts.filter((part) => isNew(part, files))], isRanged);
  $(gradio.text).focus();
}

/** @param {BoxFile[]} files @param {number} number @param {FileSelection} changes */
export function withSelection(files, number, changes) {
  return files.map((file, at) => (at === number ? { ...file, selection: { ...file.selection, ...changes } } : file));
}

/** The place in the box of the file whose preview holds an element. */
export const numberOf = (element) => $$(gradio.attachments).findIndex((holder) => holder.contains(element));
