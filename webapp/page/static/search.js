// The dialog that searches the files picked under --media-dir. Results come at once, and their verdicts later.
import { $, fill, make, parse, sayInDialog } from "./dom.js";
import { markup, options, phrase, words } from "./options.js";
import { pickedToScan } from "./picker.js";
import { listNames } from "./scan.js";
import { post } from "./server.js";
import { formatTime, timeOfDay } from "./times.js";
import { addTools } from "./tools.js";
import { askAboutPart, draftAddress, playMoment, saveFrom } from "./viewer.js";

const LOOK_MS = 400;
const THUMBNAIL_EDGE = 480;
const state = { files: [], search: "", looks: 0 };
const inSearch = (/** @type {string} */ selector) => $(`#search-dialog ${selector}`);

function openSearch() {
  const files = pickedToScan().map(({ url, name }) => ({ url, name }));
  if (JSON.stringify(files) !== JSON.stringify(state.files)) clear();
  state.files = files;
  inSearch(".chosen").textContent = listNames(files.map(({ name }) => name));
  inSearch("form").onsubmit = (event) => {
    event.preventDefault();
    look({ files, text: inSearch("[name=text]").value });
  };
  $("#search-dialog").onclose = stop;
  $("#picker").close();
  $("#search-dialog").showModal();
  inSearch("[name=text]").select();
}

function clear() {
  for (const part of [".status", ".remarks"]) fill(inSearch(part), "");
  inSearch("ol").replaceChildren();
}

const stop = () => void (inSearch("[data-tool=stopSearch]").hidden || look({ stop: true }));

async function look(/** @type {object} */ asked = {}) {
  const mine = ++state.looks;
  sayInDialog($("#search-dialog"), "");
  try {
    const seen = await post("search", { search: state.search, ...asked });
    if (mine !== state.looks) return;
    if (seen.search !== state.search) clear();
    state.search = seen.search;
    draw(seen);
    if (seen.running) setTimeout(() => mine === state.looks && look(), LOOK_MS);
  } catch (error) {
    fill(inSearch(".status"), "");
    sayInDialog($("#search-dialog"), error.message);
  }
}

function draw({ running, status, results, notes }) {
  const list = inSearch("ol");
  fill(inSearch(".status"), status);
  fill(inSearch(".remarks"), notes);
  inSearch("[data-tool=stopSearch]").hidden = !running;
  if (!list.firstChild) list.append(...results.map(card));
  results.forEach(({ confirmed }, number) => {
    const verdict = confirmed === null ? (running ? "checking" : "unchecked") : confirmed ? "confirmed" : "rejected";
    list.children[number].dataset.verdict = verdict;
    list.children[number].querySelector(".verdict").textContent = words[verdict];
  });
}

function card({ file, camera, time, start, end, clock }) {
  const [made, address] = [parse(markup.result), draftAddress(file)];
  const range = { start: start.toFixed(3), end: end.toFixed(3) };
  const when = [timeOfDay(clock, 0, true) || `${formatTime(start)} – ${formatTime(end)}`, camera];
  made.querySelector("img").src = address("frame", { time, edge: THUMBNAIL_EDGE });
  made.querySelector(".caption").append(make("b", {}, when.filter(Boolean).join(" · ")), make("small", {}, file.name));
  made.querySelector(".play").title = phrase("playFrom", { time: formatTime(start) });
  const actions = {
    play: () => playMoment(address, { start, end, track: file.selection.track }),
    like() {
      inSearch("[name=text]").value = "";
      return look({ files: state.files, like: { ...file, selection: { ...file.selection, time } } });
    },
    ask: () => askAboutPart(file, range),
    clip() {
      const padded = {
        start: Math.max(0, start - options.clipPad).toFixed(3),
        end: (end + options.clipPad).toFixed(3),
      };
      return saveFrom(address("clip", padded));
    },
  };
  for (const [name, action] of Object.entries(actions))
    made.querySelector(`.${name}`).onclick = async ({ currentTarget: button }) => {
      button.disabled = true;
      await Promise.resolve(action()).catch((error) => sayInDialog($("#search-dialog"), error.message));
      button.disabled = false;
    };
  return made;
}

addTools({ searchPicked: openSearch, stopSearch: stop });
