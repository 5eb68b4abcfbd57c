// The dialog that picks files and folders under --media-dir. A long folder is drawn as it is scrolled.
import { $, make, parse, sayInDialog } from "./dom.js";
import { box, textField, write } from "./draft.js";
import { markup, phrase, words } from "./options.js";
import { request } from "./server.js";
import { addTools } from "./tools.js";

const PICKER_ROWS = 200;
const picker = { trail: [], items: [], matching: [], picked: new Set(), lastClicked: -1, requests: 0, hasRoots: false };
const inPicker = (selector) => $(`#picker ${selector}`);

export function openPicker() {
  $("#picker").showModal();
  inPicker("ul").onscroll = drawMoreItems;
  inPicker("[name=filter]").oninput = filterItems;
  inPicker("[name=all]").onchange = ({ target }) => pick(picker.matching, target.checked);
  browse(picker.trail.at(-1)?.url ?? "");
}

async function browse(target) {
  const mine = ++picker.requests;
  try {
    const listing = await request("browse", { target });
    if (mine !== picker.requests) return;
    Object.assign(picker, listing, { picked: new Set() });
    sayInDialog($("#picker"), "");
  } catch (error) {
    sayInDialog($("#picker"), error.message);
    if (picker.trail.length) return;
  }
  picker.hasRoots ||= !picker.trail.length; // with one media folder, there is nothing above it
  const steps = [...(picker.hasRoots ? [{ name: words.allFolders, url: "" }] : []), ...picker.trail];
  inPicker(".trail").replaceChildren(...steps.map(({ name, url }) => folderButton(url, name)));
  inPicker("[name=filter]").value = "";
  filterItems();
  if (!$("#picker").contains(document.activeElement)) inPicker(".trail").lastChild?.focus(); // its button has gone
}

const folderButton = (url, ...content) => make("button", { onclick: () => browse(url) }, ...content);

function filterItems() {
  const wanted = inPicker("[name=filter]").value.trim().toLowerCase();
  picker.matching = picker.items.filter(({ name }) => name.toLowerCase().includes(wanted));
  picker.lastClicked = -1;
  const none = make("li", { className: "hint" }, words.nothingHere);
  inPicker("ul").replaceChildren(...(picker.matching.length ? [] : [none]));
  drawMoreItems();
  drawPicked();
}

function drawMoreItems() {
  const list = inPicker("ul");
  if (list.scrollHeight - list.scrollTop > 3 * list.clientHeight) return;
  const count = list.childElementCount;
  list.append(...picker.matching.slice(count, count + PICKER_ROWS).map((item, at) => itemRow(item, count + at)));
}

// With Shift, a click takes everything from the click before it.
function itemRow(item, number) {
  const tick = make("input", { type: "checkbox", item, ariaLabel: item.name, checked: picker.picked.has(item) });
  tick.onclick = ({ shiftKey }) => {
    const from = shiftKey && picker.lastClicked >= 0 ? picker.lastClicked : number;
    pick(picker.matching.slice(Math.min(from, number), Math.max(from, number) + 1), tick.checked);
    picker.lastClicked = number;
  };
  const named = [parse(markup[`${item.kind}Icon`]), make("span", {}, item.name, item.kind === "folder" ? "/" : "")];
  if (item.kind === "folder") return make("li", {}, tick, folderButton(item.url, ...named));
  return make("li", {}, make("label", {}, tick, ...named, make("small", {}, item.size)));
}

function pick(items, isPicked) {
  for (const item of items) picker.picked[isPicked ? "add" : "delete"](item);
  drawPicked();
}

const pickedItems = () => picker.items.filter((item) => picker.picked.has(item));
export const pickedToScan = () =>
  picker.picked.size ? pickedItems().filter(({ kind }) => kind !== "image") : picker.trail.slice(-1);

function drawPicked() {
  const { picked, matching } = picker;
  for (const tick of inPicker("ul").querySelectorAll("input")) tick.checked = picked.has(tick.item);
  inPicker("[name=all]").checked = matching.length > 0 && matching.every((item) => picked.has(item));
  inPicker(".count").textContent = picked.size ? phrase("selected", { count: picked.size }) : "";
  inPicker("[data-tool=attachPicked]").disabled = !picked.size || pickedItems().some(({ kind }) => kind === "folder");
  inPicker("[data-tool=searchPicked]").disabled = !pickedToScan().length;
  const textContent = picked.size ? words.scanSelected : words.scanFolder;
  Object.assign(inPicker("[data-tool=scanPicked]"), { textContent, disabled: !pickedToScan().length });
}

async function attachPicked() {
  try {
    const { files } = await request("pick", { files: pickedItems().map(({ url, name }) => ({ url, name })) });
    $("#picker").close();
    write({ files: [...box.files, ...files] });
    textField().focus();
  } catch (error) {
    sayInDialog($("#picker"), error.message);
  }
}

addTools({ browse: openPicker, attachPicked });
