// The frame of the page: its sidebars, and the settings panel's folds and choices.
import { $, $$, on, onRedraw, signal } from "./dom.js";
import { gradio, options } from "./options.js";
import { addTools } from "./tools.js";

const LEAST_WIDTHS = { saved: 1000, settings: 1400 }; // of a window in which each sidebar starts open

/** @param {string} id @param {boolean} isOpen */
function setSidebar(id, isOpen) {
  if (Boolean($(`#${id}${gradio.openToggle}`)) !== isOpen) $(`#${id} ${gradio.toggle}`).click();
}

/** In a narrow window, the list of conversations gives way once one is chosen. */
export function makeRoomForChat() {
  if (innerWidth < LEAST_WIDTHS.saved) setSidebar("saved", false);
}

// Gradio leaves a sidebar's button without a name of its own.
function setUpSidebars() {
  for (const [id, label] of Object.entries(options.sidebars)) {
    const toggle = $(`#${id} ${gradio.toggle}:not([title])`);
    if (!toggle) continue;
    toggle.ariaLabel = toggle.title = label;
    if (innerWidth >= LEAST_WIDTHS[id]) setSidebar(id, true);
  }
}
onRedraw(setUpSidebars);
setUpSidebars();
addTools({ openSettings: () => setSidebar("settings", true) });

// A redraw of the panel closes every fold, so those that the reader opened are opened again.
const opened = new Map();
const foldName = (heading) => `${heading.closest("[id]").id} ${heading.textContent}`;
on("click", "#settings summary", (heading) => opened.set(foldName(heading), !heading.parentElement.open));
new MutationObserver(() => {
  for (const heading of $$("#settings details:not([open]) > summary"))
    if (opened.get(foldName(heading))) heading.parentElement.open = true;
}).observe(document.body, { childList: true, characterData: true, attributeFilter: ["open"], subtree: true });

on("click", "[data-choose]", (chosen) => {
  for (const button of $$("[data-choose]")) button.ariaCurrent = String(button === chosen);
  signal("chosen", { index: 0, value: chosen.dataset.choose });
  $("#suggested").scrollIntoView({ block: "start" }); // the model's plan is drawn below the list
});
