// The list of conversations: its dates, its search, and the menu on each row.
import { open } from "./chat.js";
import { drawParts, showProblem } from "./conversation.js";
import { $, $$, debounce, on, onRedraw, save, sayInDialog } from "./dom.js";
import { forServer, heldFiles } from "./draft.js";
import { options, phrase } from "./options.js";
import { lookAgain, request, tab } from "./server.js";
import { act, addTools } from "./tools.js";

const TYPING_MS = 200;

/** What this tab has of the list, and wants of it. It goes with each look. */
export const titles = { version: "", search: "", pages: 1 };
/** The row whose menu was opened last. */
let chosen = { conversation: "", title: "" };

/** Keeps the focus on its row. @param {{version: string, html: string}} changed */
export function drawTitles({ version, html }) {
  const focused = /** @type {HTMLElement} */ (document.activeElement.closest("#titles li > button"));
  titles.version = version;
  drawParts({ titles: html });
  if (focused) $(`#titles .${focused.className}[data-value="${focused.dataset.value}"]`)?.focus();
}

onRedraw(() => {
  const language = navigator.languages.find((one) => one.startsWith(options.language)) ?? options.language;
  for (const time of $$("#titles time:empty"))
    time.textContent = new Date(time.dateTime).toLocaleString(language, { dateStyle: "medium", timeStyle: "short" });
});

on("input", "#titles [name=search]", (field) => {
  Object.assign(titles, { search: field.value.slice(0, 1000), pages: 1 });
  debounce("titles", TYPING_MS, lookAgain);
});

function openMenu(/** @type {HTMLElement} */ button) {
  const menu = $("#row-menu");
  chosen = { conversation: button.dataset.value, title: button.dataset.title };
  menu.showPopover();
  const { left, bottom } = button.getBoundingClientRect();
  menu.style.left = `${Math.min(left, innerWidth - menu.offsetWidth - 8)}px`;
  menu.style.top = `${Math.min(bottom, innerHeight - menu.offsetHeight - 8)}px`;
  menu.querySelector("button").focus();
}

on("click", "#row-menu button", () => $("#row-menu").hidePopover());
on("keydown", "#row-menu button", (button, key) => {
  const buttons = $$("#row-menu button");
  const step = { ArrowDown: 1, ArrowUp: -1 }[key.key];
  if (step) buttons.at((buttons.indexOf(button) + step) % buttons.length).focus();
  if (key.key === "Tab") $("#row-menu").hidePopover();
});

function rename() {
  const dialog = $("#rename-dialog");
  const form = dialog.querySelector("form");
  const { conversation, title } = chosen;
  form.elements.title.value = title;
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      await request("rename", { conversation, text: form.elements.title.value });
      dialog.close();
      lookAgain();
    } catch (error) {
      sayInDialog(dialog, error.message);
    }
  };
  sayInDialog(dialog, "");
  dialog.showModal();
  form.elements.title.select();
}

async function remove() {
  const { conversation, title } = chosen;
  if (!confirm(phrase("delete", { title }))) return;
  const isDone = await act("delete", { conversation, files: heldFiles().map(forServer) });
  if (isDone && conversation === tab.shown.conversation) open("");
}

async function exportAs({ dataset }) {
  showProblem("");
  const file = await request("export", { conversation: chosen.conversation, target: dataset.format });
  save(file.name, file.text);
}

function moreTitles() {
  titles.pages++;
  lookAgain();
}

addTools({ openMenu, rename, remove, exportAs, moreTitles });
