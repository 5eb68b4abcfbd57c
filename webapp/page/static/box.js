// What the buttons and chips in and under the message box do.
import { openClockDialog } from "./clock.js";
import { showProblem } from "./conversation.js";
import { $, $$, on } from "./dom.js";
import { box, forServer, heldFiles, joined, NO_RANGE, withFields } from "./draft.js";
import { gradio } from "./options.js";
import { changeFiles, numberOf, previews, withSelection } from "./previews.js";
import { post, request } from "./server.js";
import { addTools } from "./tools.js";
import { viewFileInBox } from "./viewer.js";

/** The changes to a selection that take each chip away. @type {Record<string, FileSelection>} */
const WITHOUT = {
  range: { start: null, end: null, omitted: false },
  pages: { pages: "" },
  time: { time: null },
  crop: { crop: null },
};

async function openFile(/** @type {number} */ number) {
  const preview = (await previews()).files[number];
  if (preview?.problem) showProblem(preview.problem);
  else if (preview && $$(gradio.attachments)[number].querySelector(".preview img"))
    viewFileInBox(number, preview.selection);
}

/** @param {number} number @param {number} step */
async function moveFile(number, step) {
  await withFields((fields) => {
    const files = [...fields.box.files];
    files.splice(number + step, 0, ...files.splice(number, 1));
    fields.box = { ...fields.box, files };
  });
  await previews();
  const buttons = $$(".below > button:enabled", $$(gradio.attachments)[number + step]);
  buttons.at(step > 0 ? -1 : 0)?.focus();
}

/** @param {number} number @param {string} clock */
async function setClock(number, clock) {
  const { files } = await post("box", { files: withSelection(box.files, number, { clock }).map(forServer) });
  if (files[number].problem) throw new Error(files[number].problem);
  await withFields(
    (fields) => (fields.box = { ...fields.box, files: withSelection(fields.box.files, number, { clock }) }),
  );
}

on("click", "[data-preview]", (button) => {
  const number = numberOf(button);
  const actions = {
    open: () => openFile(number),
    earlier: () => moveFile(number, -1),
    later: () => moveFile(number, 1),
    clock: () => openClockDialog(button.title, button.dataset.clock, (clock) => setClock(number, clock)),
  };
  actions[button.dataset.preview]();
});

on("click", "[data-chip]", (button) => {
  const [number, { field }] = [numberOf(button), button.closest(".chip").dataset];
  if (button.dataset.chip === "change") openFile(number);
  else changeFiles((files) => withSelection(files, number, WITHOUT[field]));
});

on("input", ".preview [name=pages]", (field) => {
  const number = numberOf(field);
  changeFiles((files) => withSelection(files, number, { pages: field.value }));
});

/** The server deletes an upload that is removed from the box, unless another part of it stays. @param {Event} event */
function discardRemoved({ target }) {
  if (!(target instanceof Element) || !target.closest(gradio.removeFile)) return;
  const file = box.files[numberOf(target)];
  if (file && heldFiles().filter(({ path }) => path === file.path).length === 1)
    request("discard", { files: [forServer(file)] }).catch(() => {}); // it expires anyway
}

document.addEventListener("click", discardRemoved, { capture: true }); // before Gradio takes the file out

function showRange(/** @type {boolean} */ isOpen) {
  $("#range .fields").hidden = !isOpen;
  $("[data-tool=toggleRange]").ariaExpanded = String(isOpen);
}

function showWebcam(/** @type {boolean} */ isOpen) {
  document.body.classList.toggle("webcam", isOpen);
  $("[data-tool=toggleWebcam]").ariaExpanded = String(isOpen);
}

addTools({
  toggleRange: () => showRange($("#range .fields").hidden),
  toggleWebcam: () => showWebcam(!document.body.classList.contains("webcam")),
  clearRange: () => withFields((fields) => (fields.range = NO_RANGE)),
  openRange() {
    const pages = $("#tools .tools [name=pages]");
    if (!pages.value) showRange(true);
    (pages.value ? pages : $("#range [name=start]")).focus();
  },
});

/** Gradio calls it with the webcam's clip, which it then clears. @param {BoxFile} file */
export function attachRecording(file) {
  if (!file?.path) return gradio.unchanged;
  const clip = { ...file, orig_name: `webcam${file.path.match(/\.\w+$/)?.[0] ?? ""}` };
  withFields((fields) => (fields.box = joined(fields.box, { files: [clip] })));
  return null;
}
