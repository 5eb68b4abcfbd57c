// Starting a scan, and what can be done with one: stopping, resuming and downloading it, and correcting its clock.
import { begin } from "./attempts.js";
import { openClockDialog } from "./clock.js";
import { showProblem } from "./conversation.js";
import { $, $$, on, parse, save, sayInDialog } from "./dom.js";
import { forServer, read, takeOut } from "./draft.js";
import { settingsTyped } from "./generation.js";
import { markup, options, phrase, words } from "./options.js";
import { openPicker, pickedToScan } from "./picker.js";
import { previews } from "./previews.js";
import { scroll } from "./scroll.js";
import { fetchOrExplain, lookAgain, request, tab } from "./server.js";
import { scanViews } from "./timeline.js";
import { act, addTools } from "./tools.js";
import { uploadsDone } from "./uploads.js";
import { showConversation } from "./viewer.js";

const NAMES_SHOWN = 3;

/** The first few names, and how many more there are. @param {string[]} names */
export function listNames(names) {
  const [first, count] = [names.slice(0, NAMES_SHOWN).join(", "), names.length - NAMES_SHOWN];
  return count > 0 ? phrase("more", { names: first, count }) : first;
}

/**
 * `what` has the action's `files`, or the `target` that is attached already. `typed` leaves the box once it has begun.
 * @param {string[]} names @param {object} what @param {{start?: string, end?: string}} range @param {Draft} typed
 */
export function openScanDialog(names, what, { start = "", end = "" } = {}, typed = {}) {
  const [dialog, form] = [$("#scan-dialog"), $("#scan-dialog form")];
  form.querySelector(".chosen").textContent = listNames(names);
  form.reset();
  [form.start.value, form.end.value] = [start, end];
  form.onsubmit = (event) => {
    event.preventDefault();
    const { prompt: text, ...given } = Object.fromEntries(new FormData(form));
    startScan(dialog, { ...what, ...given, text }, typed);
  };
  form.oninput = () => dialog.querySelector(".main").disabled || sayInDialog(dialog, "");
  sayInDialog(dialog, "");
  dialog.showModal();
  sayWhetherItLasts(form.querySelector(".lasts"));
}

async function sayWhetherItLasts(/** @type {Element} */ hint) {
  const reply = await fetchOrExplain(`${options.root}/page/lasts`).catch(() => null);
  if (reply) hint.textContent = (await reply.json()) ? words.scanLasts : words.scanEnds;
}

/** @param {any} dialog @param {object} fields @param {Draft} typed */
async function startScan(dialog, fields, typed) {
  const [button, begunIn] = [dialog.querySelector(".main"), tab.shown];
  button.disabled = true;
  dialog.querySelector(".outcome").innerHTML = markup.decoding;
  try {
    const begun = await begin("scan", fields, await settingsTyped(), typed);
    takeOut(typed);
    if (tab.shown === begunIn) tab.shown.conversation = begun.conversation;
    showConversation();
    showProblem("");
    scroll.isFollowing = true;
    lookAgain();
  } catch (error) {
    sayInDialog(dialog, error.message);
  }
  button.disabled = false;
}

const scanAttached = ({ dataset }) => openScanDialog([dataset.name], { target: dataset.file });

/** The videos in the box, or else the latest in the conversation, or else whatever is picked on the server. */
async function scanWhatIsThere() {
  await uploadsDone();
  const { files: held, range } = read();
  const known = await previews();
  const files = held.filter((_, number) => !known.files[number]?.isStill);
  const latest = $$("[data-tool=scanAttached]").at(-1);
  const names = files.map((file) => file.orig_name);
  if (files.length) openScanDialog(names, { files: files.map(forServer) }, range, { files, range });
  else if (latest) scanAttached(latest);
  else if ($("#picker")) openPicker();
  else showProblem(words.noVideo);
}

function scanPicked() {
  const files = pickedToScan().map(({ url, name }) => ({ url, name }));
  openScanDialog(
    files.map(({ name }) => name),
    { files },
  );
}

async function saveClips(/** @type {any} */ button) {
  const address = `${options.root}/page/clips/${tab.shown.conversation}/${button.closest("[data-scan]").dataset.scan}`;
  const label = button.textContent;
  Object.assign(button, { disabled: true, textContent: parse(markup.saving).textContent });
  try {
    save("clips.zip", await (await fetchOrExplain(address)).blob());
  } finally {
    Object.assign(button, { disabled: false, textContent: label });
  }
}

addTools({ scan: scanWhatIsThere, scanAttached, scanPicked, saveClips });

on("click", "button[data-scan-action]", async (button) => {
  const { scanAction, ending } = button.dataset;
  const file = await act(scanAction, { target: button.closest("[data-scan]").dataset.scan, text: ending });
  if (file?.name) save(file.name, file.text);
});

// Of a video that has been sent, or of a scan.
on("click", "button[data-correct]", ({ dataset, previousElementSibling }) => {
  openClockDialog(previousElementSibling.textContent, dataset.clock, async (clock) => {
    await request("clock", { target: dataset.correct, clock });
    scroll.isFollowing = false;
    scanViews.get(dataset.correct)?.look();
    lookAgain();
  });
});
