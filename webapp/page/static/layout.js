// The frame of the page: its sidebars, the settings panel's folds and choices, and dropping a file.
import { $, $$, on, onRedraw, signal } from "./dom.js";
import { gradio, options } from "./options.js";

const LEAST_WIDTHS = { saved: 1100, settings: 900 }; // of a window in which each sidebar starts open

for (const [id, width] of Object.entries(LEAST_WIDTHS)) {
  if (innerWidth >= width) continue;
  const closing = setInterval(() => {
    const toggle = $(`#${id}${gradio.openToggle}`);
    toggle?.click();
    if (toggle) clearInterval(closing);
  }, 20);
}

// Gradio leaves these without a name of their own.
function nameControls() {
  for (const [id, label] of Object.entries(options.sidebars))
    $(`#${id} ${gradio.toggle}`)?.setAttribute("aria-label", label);
  for (const button of $$(gradio.buttons)) button.setAttribute("aria-label", button.textContent.trim());
  const box = $(gradio.text);
  box?.setAttribute("aria-label", box.placeholder);
}
onRedraw(nameControls);
nameControls();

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

// A file dropped anywhere goes into the box, instead of replacing the page.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.defaultPrevented || !event.dataTransfer.files.length) return;
  event.preventDefault();
  const input = $(gradio.files);
  input.files = event.dataTransfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
});
