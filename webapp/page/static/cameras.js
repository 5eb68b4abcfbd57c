// The dialog with the cameras that the server watches: each one's latest frame, and the events on a scan's lanes.
import { $, make, parse, sayInDialog } from "./dom.js";
import { Lanes } from "./lanes.js";
import { markup, options, words } from "./options.js";
import { post } from "./server.js";
import { addTools } from "./tools.js";
import { askAboutPart, draftAddress, playMoment } from "./viewer.js";

const LOOK_MS = 2000;
const inCameras = (/** @type {string} */ selector) => $(`#cameras ${selector}`);
const say = (/** @type {string} */ message) => sayInDialog($("#cameras"), message);
const pictureOf = (asked) => `${options.root}/page/cameras/picture?${new URLSearchParams(asked)}`;

/** Offers the dialog to a visitor who may see a camera. A folder's cameras appear with their first files. */
export async function offerCameras() {
  if (!$("#show-cameras")) return;
  const seen = await post("cameras", {}).catch(() => ({}));
  $("#show-cameras").hidden = !seen.cameras?.length && !seen.failure;
  if ($("#show-cameras").hidden) setTimeout(offerCameras, 5 * LOOK_MS);
}

/** Fetches a moment as a file, and plays it or puts it in the message box. */
async function use(moment, asks = false) {
  inCameras(".outcome").replaceChildren(parse(markup.saving));
  try {
    const file = await post("cameras/part", moment);
    say("");
    await (asks ? askAboutPart(file) : playMoment(draftAddress(file), {}));
  } catch (error) {
    say(error.message);
  }
}

/** An element stays as long as its key does, so that none is replaced in the middle of a click. */
function drawList(list, items, keyOf, makeOne) {
  const known = new Map([...list.children].map((one) => [one.dataset.key, one]));
  const wanted = items.map((item) => known.get(keyOf(item)) ?? makeOne(item));
  wanted.forEach((one, number) => {
    one.dataset.key = keyOf(items[number]);
    if (list.children[number] !== one) list.insertBefore(one, list.children[number] ?? null);
  });
  while (list.children.length > wanted.length) list.lastChild.remove();
  return wanted;
}

function withActions(made, moment) {
  made.querySelector(".play").onclick = () => use(moment);
  made.querySelector(".ask").onclick = () => use(moment, true);
  return made;
}

function eventRow({ id, event, camera, find, clock, until, text }) {
  const label = [clock.replace("T", " ") + (until ? ` – ${until.slice(11)}` : ""), camera].join(" · ");
  if (event !== "match") {
    const said = make("span", {}, make("small", {}, label), make("span", { title: text }, words[event]));
    return make("li", { className: "gap" }, said);
  }
  const row = parse(markup.row);
  row.querySelector("img").src = pictureOf({ camera, event: id });
  row.querySelector("b").after(` ${label}`);
  row.querySelector("b").textContent = find;
  row.querySelector(".text").textContent = text;
  return withActions(row, { camera, event: id });
}

function draw({ cameras, events }) {
  const tile = ({ name }) => withActions(parse(markup.camera), { camera: name });
  drawList(inCameras(".tiles"), cameras, ({ name }) => name, tile).forEach((made, number) => {
    const { name, isOffline, time } = cameras[number];
    const picture = made.querySelector("img");
    if (time && picture.complete) picture.src = pictureOf({ camera: name, time });
    made.querySelector("b").textContent = name;
    made.querySelector(".verdict").textContent = isOffline ? words.offline : words.live;
    made.dataset.verdict = isOffline ? "rejected" : "confirmed";
  });
  drawList(inCameras(".segments"), events, ({ id, camera }) => `${id} ${camera}`, eventRow);
  inCameras(".none").textContent = events.length ? "" : words.noEvents;
}

async function showCameras() {
  const dialog = $("#cameras");
  let origin = 0;
  const lanes = new Lanes(inCameras(".overview"), inCameras(".scale"), null, {
    time: (time) => use({ camera: lanes.fileAt(time).camera, time: origin + lanes.placeOf(time) }),
    gap: (gap) => say(`${words.behind}: ${gap.when}`),
  });
  dialog.showModal();
  say("");
  while (dialog.open) {
    try {
      const seen = await post("cameras", {});
      if (!seen.cameras) throw new Error(seen.failure ?? words.offline);
      draw(seen);
      origin = seen.origin;
      lanes.found = seen.found;
      if (seen.found.files.length) lanes.draw();
    } catch (error) {
      say(error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, LOOK_MS));
  }
}

addTools({ showCameras });
