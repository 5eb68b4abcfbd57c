// What the buttons and chips of the message box do.
import { openClockDialog } from "./clock.js";
import { showProblem } from "./conversation.js";
import { $, $$, on } from "./dom.js";
import { box, endEdit, forServer, heldFiles, NO_RANGE, rangeField, read, textField, write } from "./draft.js";
import { changeFiles, numberOf, previews, withSelection } from "./previews.js";
import { post, request } from "./server.js";
import { addTools } from "./tools.js";
import { viewFileInBox } from "./viewer.js";

/** The changes to a selection that take each chip away. @type {Record<string, FileSelection>} */
const WITHOUT = {
  range: { start: null, end: null, omitted: false },
  time: { time: null },
  crop: { crop: null },
};

async function openFile(/** @type {number} */ number) {
  const preview = (await previews()).files[number];
  if (preview?.problem) showProblem(preview.problem);
  else if (preview && $$("#box .preview")[number].querySelector("img")) viewFileInBox(number, preview.selection);
}

/** @param {number} number @param {number} step */
async function moveFile(number, step) {
  write({ files: box.files.toSpliced(number, 1).toSpliced(number + step, 0, box.files[number]) });
  await previews();
  const buttons = $$(".below > button:enabled", $$("#box .preview")[number + step]);
  buttons.at(step > 0 ? -1 : 0)?.focus();
}

/** The server deletes an upload that is removed from the box, unless another part of it stays. */
function removeFile(/** @type {number} */ number) {
  const file = box.files[number];
  const files = box.files.toSpliced(number, 1);
  write({ files, range: files.length || box.editing ? undefined : NO_RANGE });
  if (!heldFiles().some(({ path }) => path === file.path))
    request("discard", { files: [forServer(file)] }).catch(() => {}); // it expires anyway
  textField().focus();
}

/** @param {number} number @param {string} clock */
async function setClock(number, clock) {
  const { files } = await post("box", { files: withSelection(box.files, number, { clock }).map(forServer) });
  if (files[number].problem) throw new Error(files[number].problem);
  write({ files: withSelection(box.files, number, { clock }) });
}

on("click", "[data-preview]", (button) => {
  const number = numberOf(button);
  const actions = {
    open: () => openFile(number),
    remove: () => removeFile(number),
    earlier: () => moveFile(number, -1),
    later: () => moveFile(number, 1),
    clock: () => openClockDialog(button.title, button.dataset.clock, (clock) => setClock(number, clock)),
  };
  actions[button.dataset.preview]();
});

on("click", "[data-chip]", (button) => {
  const number = numberOf(button);
  const { field } = button.closest(".chip").dataset;
  if (button.dataset.chip === "change") openFile(number);
  else changeFiles((files) => withSelection(files, number, WITHOUT[field]));
});

on("input", ".preview [name=pages]", (field) => {
  const number = numberOf(field);
  changeFiles((files) => withSelection(files, number, { pages: field.value }));
});

/** The question's field grows with its text. */
document.addEventListener("shardchat:draft", () => {
  const field = textField();
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
});

function showRange(/** @type {boolean} */ isOpen) {
  $("#range").hidden = !isOpen;
  $("[data-tool=toggleRange]").ariaExpanded = String(isOpen);
  if (isOpen) rangeField("start").focus();
}

function showWebcam(/** @type {boolean} */ isOpen) {
  document.body.classList.toggle("webcam", isOpen);
  $("[data-tool=toggleWebcam]").ariaExpanded = String(isOpen);
}

addTools({
  toggleRange: () => showRange($("#range").hidden),
  toggleWebcam: () => showWebcam(!document.body.classList.contains("webcam")),
  clearRange: () => write({ range: NO_RANGE }),
  readOtherwise: ({ dataset }) => write({ range: { ...read().range, start: dataset.start, end: dataset.end } }),
  openRange: () => (read().range.pages ? rangeField("pages").focus() : showRange(true)),
  cancelEdit: endEdit,
});
