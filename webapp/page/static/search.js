// The dialog that searches the files picked under --media-dir. Results come at once, and their verdicts later.
import { $, fill, make, parse, sayInDialog } from "./dom.js";
import { markup, phrase, words } from "./options.js";
import { pickedToScan } from "./picker.js";
import { listNames } from "./scan.js";
import { post, Unreachable } from "./server.js";
import { formatTime, timeOfDay } from "./times.js";
import { addTools } from "./tools.js";
import { askAboutPart, draftAddress, playMoment, saveFrom } from "./viewer.js";

const LOOK_MS = 400;
const STUDYING_MS = 20_000; // between looks at a search that has ended, which keep the index model loaded
const THUMBNAIL_EDGE = 480;
const state = { files: [], search: "", running: false, like: null, seen: null, timer: 0, requests: Promise.resolve() };
const inSearch = (/** @type {string} */ selector) => $(`#search-dialog ${selector}`);
const say = (/** @type {string} */ message) => sayInDialog($("#search-dialog"), message);

function openSearch() {
  const files = pickedToScan().map(({ url, name }) => ({ url, name }));
  if (JSON.stringify(files) !== JSON.stringify(state.files)) forget();
  state.files = files;
  inSearch(".chosen").textContent = listNames(files.map(({ name }) => name));
  inSearch("form").onsubmit = (event) => {
    event.preventDefault();
    const text = inSearch("[name=text]").value;
    begin(text, text.trim() ? null : state.like);
  };
  inSearch("[name=text]").oninput = () => say("");
  $("#picker").close();
  showSearch();
  inSearch("[name=text]").select();
}

/** A dialog that is only put aside, for a question or a scan, goes on searching and leaves a way back. */
function showSearch() {
  const dialog = $("#search-dialog");
  dialog.returnValue = "";
  dialog.onclose = () => {
    $("#last-search").hidden = dialog.returnValue !== "aside";
    if (dialog.returnValue !== "aside") stop();
  };
  dialog.showModal();
  look();
}

function forget() {
  stop();
  inTurn(async () => show({ search: "", running: false, status: "", results: [], notes: "" }, null));
}

/** One request at a time, so that each knows which search the one before it has left. @param {() => Promise<void>} request */
function inTurn(request) {
  state.requests = state.requests.then(async () => {
    clearTimeout(state.timer);
    await request().catch((error) => say(error.message));
    if (state.running) state.timer = setTimeout(look, LOOK_MS);
    else if (state.search && $("#search-dialog").open) state.timer = setTimeout(look, STUDYING_MS);
  });
  return state.requests;
}

/** A search that is refused leaves the one before it as it was. @param {string} text @param {any} like */
function begin(text, like) {
  return inTurn(async () => {
    say("");
    show(await post("search", { search: state.search, files: state.files, text, like: like?.file }), like);
  });
}

const stop = () => look({ stop: true });

function look(asked = {}) {
  return inTurn(async () => {
    if (!state.search || (document.hidden && !state.running)) return;
    try {
      draw(await post("search", { search: state.search, ...asked }));
    } catch (error) {
      if (!state.running) return;
      if (error instanceof Unreachable) return fill(inSearch(".status"), make("p", {}, error.message).outerHTML);
      draw({ ...state.seen, running: false, status: "" });
      throw error;
    }
  });
}

/** Shows a new search, with the frame that it looks for if there is one. */
function show(seen, like) {
  Object.assign(state, { search: seen.search, like });
  inSearch(".example").hidden = !like;
  if (like) {
    inSearch(".example img").src = like.picture;
    inSearch(".example small").textContent = like.label;
    Object.assign(inSearch("[name=text]"), { value: "" }).focus();
  }
  inSearch("ol").replaceChildren();
  draw(seen);
}

function draw(seen) {
  const { running, status, results, notes } = seen;
  Object.assign(state, { seen, running });
  const list = inSearch("ol");
  fill(inSearch(".status"), status);
  fill(inSearch(".remarks"), notes);
  inSearch("[data-tool=stopSearch]").hidden = !running;
  const cards = new Map([...list.children].map((one) => [one.dataset.key, one])); // which change while it indexes
  const keys = results.map(({ file, time, start, end, camera }) => [file.url, time, start, end, camera].join());
  if (String(keys) !== String([...cards.keys()])) {
    list.replaceChildren(...results.map((result, number) => cards.get(keys[number]) ?? card(result)));
  }
  results.forEach(({ confirmed }, number) => {
    const undecided = running && !seen.indexing ? "checking" : "unchecked";
    const verdict = confirmed === null ? undecided : confirmed ? "confirmed" : "rejected";
    Object.assign(list.children[number].dataset, { verdict, key: keys[number] });
    list.children[number].querySelector(".verdict").textContent = words[verdict];
  });
}

function card({ file, camera, time, start, end, clock, clip }) {
  const [made, address] = [parse(markup.result), draftAddress(file)];
  const when = timeOfDay(clock, 0, true) || `${formatTime(start)} – ${formatTime(end)}`;
  const label = [when, camera].filter(Boolean).join(" · ");
  const picture = address("frame", { time, edge: THUMBNAIL_EDGE });
  made.querySelector("img").src = picture;
  made.querySelector(".caption").append(make("b", {}, label), make("small", {}, file.name));
  made.querySelector(".play").title = phrase("playFrom", { time: formatTime(start) });
  const actions = {
    play: () => void playMoment(address, { start, end }),
    like: () => begin("", { file: { ...file, selection: { ...file.selection, time } }, picture, label }),
    ask: () => askAboutPart(file, { start: start.toFixed(3), end: end.toFixed(3) }),
    async clip() {
      inSearch(".outcome").replaceChildren(parse(markup.saving));
      await saveFrom(address("clip", { start: clip.start, end: clip.end }));
      inSearch(".outcome").replaceChildren(make("p", { className: "hint", role: "status" }, clip.note));
    },
  };
  // A button that is `disabled` would lose the focus.
  made.onclick = async ({ target }) => {
    const button = target.closest("[data-do]");
    if (!button || button.ariaDisabled) return;
    button.ariaDisabled = "true";
    await Promise.resolve(actions[button.dataset.do]()).catch((error) => say(error.message));
    button.ariaDisabled = null;
  };
  return made;
}

addTools({ searchPicked: openSearch, showSearch, stopSearch: stop });
