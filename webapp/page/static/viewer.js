// The viewer: a picture, a page or a video's frame at full size, in which to choose a part to ask about, scan or save.
// While a video is paused, the picture is the server's own frame. So it is just what the model would get, in any codec.
import { $, $$, make, on, parse, save, sayInDialog } from "./dom.js";
import { box, forServer, textField } from "./draft.js";
import { markup, options } from "./options.js";
import { addressOf, pauseAllBut, Player, playerOf } from "./player.js";
import { addParts, changeFiles } from "./previews.js";
import { openScanDialog } from "./scan.js";
import { fetchOrExplain, request } from "./server.js";
import { exactTime, formatTime } from "./times.js";
import { addTools } from "./tools.js";

const VIEWER_EDGE = 2560;
const LEAST_DRAG = 6; // CSS pixels; less is a click
/** @type {Viewer} */
let viewer = null;

/** @typedef {import("./player.js").Address} Address */

/**
 * @param {Address} address
 * @param {FileSelection} chosen What it shows and has marked at first.
 * @param {BoxFile} inBox The file of the message box that it shows, if it is one.
 */
function openViewer(address, chosen, inBox = null) {
  viewer?.close();
  pauseAllBut();
  viewer = new Viewer(address, inBox);
  return viewer.attempt(() => viewer.open(chosen));
}

/** Of a file in the message box, or under --media-dir. @param {DraftFile} file */
export const draftAddress = ({ path, url, name, selection }) =>
  addressOf(`${options.root}/page/draft`, { path, url, name, clock: selection.clock, track: selection.track });

/** @param {number} number @param {FileSelection} selection With the file's part of any typed range. */
export function viewFileInBox(number, selection) {
  openViewer(draftAddress({ ...forServer(box.files[number]), selection }), selection, box.files[number]);
}

/** Opens a video with a range marked, and plays it. @param {Address} address @param {FileSelection} range */
export async function playMoment(address, range) {
  const opening = openViewer(address, range);
  const opened = viewer;
  await opening;
  await opened.fetching;
  if (viewer === opened && opened.size) opened.play();
}

/** Closes the dialogs that would hide the conversation. A search goes on meanwhile. */
export function showConversation() {
  viewer?.close();
  for (const dialog of $$("#tools dialog[open]")) dialog.close("aside");
}

/** Downloads a file under the name that the server gives it. @param {string} address @param {AbortSignal} [signal] */
export async function saveFrom(address, signal) {
  const reply = await fetchOrExplain(address, signal);
  save(decodeURIComponent(reply.headers.get("content-disposition").split("UTF-8''")[1]), await reply.blob());
}

/**
 * Puts a part of a file into the message box, as a new attachment or in the place of the one that was opened.
 * @param {DraftFile} file @param {{start?: string, end?: string}} range @param {BoxFile} inBox
 */
export async function askAboutPart(file, range = {}, inBox = null) {
  const [part] = (await request("part", { files: [file], ...range })).files;
  const number = box.files.findIndex(
    (one) => inBox && JSON.stringify(forServer(one)) === JSON.stringify(forServer(inBox)),
  );
  if (number < 0) await addParts([part]);
  else await changeFiles((files) => files.with(number, part));
  showConversation();
  textField().focus();
}

/** A file as `about` gives it, with another selection. Its clock stays. @param {DraftFile} file @returns {DraftFile} */
const partOf = (file, /** @type {FileSelection} */ selection) => ({
  ...file,
  selection: { clock: file.selection.clock, track: file.selection.track, ...selection },
});

class Viewer {
  dialog = $("#viewer");
  picture = this.dialog.querySelector(".picture");
  still = make("img", { alt: "", draggable: false });
  video = make("video", { playsInline: true, preload: "metadata" });
  player = new Player(this.video, this.dialog.querySelector(".outcome"));
  aborter = new AbortController();
  position = 0; // seconds from the first frame, or a page's number
  size = null; // of the original
  /** @type {{time?: number, step?: number, page?: number}} */
  wanted = null; // the frame or the page that is still to be fetched

  /** @param {Address} address @param {BoxFile} inBox */
  constructor(address, inBox) {
    this.address = address;
    this.inBox = inBox;
    this.fields = Object.fromEntries([...this.dialog.querySelectorAll("input")].map((input) => [input.name, input]));
  }

  on(element, name, handler) {
    element.addEventListener(name, handler, { signal: this.aborter.signal });
  }

  async attempt(work) {
    sayInDialog(this.dialog, "");
    try {
      await work();
    } catch (error) {
      if (viewer === this) sayInDialog(this.dialog, error.message);
    }
  }

  async open(/** @type {FileSelection} */ chosen) {
    const { dialog, fields } = this;
    dialog.className = "loading";
    dialog.querySelector("h2").textContent = "";
    dialog.showModal();
    this.dialog.querySelector(".stage").focus();
    this.on(dialog, "close", () => dialog.open || this.close());
    this.about = await (await fetchOrExplain(this.address("about"), this.aborter.signal)).json();
    const { file, duration, pages } = this.about;
    dialog.classList.add(duration ? "video" : pages ? "pages" : "one-picture");
    Object.assign(fields.position, duration ? { min: 0, max: duration } : { min: 1, max: pages });
    fields.crop.value = chosen.crop ?? file.selection.crop ?? "";
    [fields.start.value, fields.end.value] = [chosen.start, chosen.end].map(exactTime);
    this.picture.prepend(...(duration ? [this.video] : []), this.still);
    if (duration) this.setUpVideo();
    this.on(dialog, "click", ({ target }) => this.press(target.closest("[data-do]")));
    this.on(dialog, "keydown", (event) => this.pressKey(event));
    this.on(fields.position, "input", () => this.go(Number(fields.position.value)));
    this.on(fields.crop, "input", () => this.drawCrop());
    this.on(this.picture, "pointerdown", (event) => this.drag(event));
    // Chromium would take a quick drag for a fling, and spend the next tap on stopping it.
    this.on(this.picture, "touchmove", (event) => event.touches.length === 1 && event.preventDefault());
    const page = parseInt(chosen.pages || file.selection.pages);
    this.go(duration ? (chosen.time ?? file.selection.time ?? chosen.start ?? 0) : page > 0 ? page : 1);
  }

  setUpVideo() {
    const { video, dialog, player } = this;
    player.open(this.address, this.about.duration);
    player.onEnd = () => this.pause();
    player.start().catch(() => {}); // playing says why
    this.on(video, "seeked", () => this.wanted && player.facts?.track === null && dialog.classList.add("live"));
    this.on(video, "timeupdate", () => video.paused || this.drawPosition(player.time));
    this.on(video, "playing", () => dialog.classList.add("live"));
  }

  get isPlaying() {
    return this.dialog.classList.contains("playing");
  }

  get playedTo() {
    return this.isPlaying && !this.player.starting ? this.player.time : this.position;
  }

  /** The arrows step, and the space bar plays, wherever those keys have no other use. @param {any} event */
  pressKey(event) {
    const action = { ArrowLeft: "back", ArrowRight: "forward", " ": "play" }[event.key];
    const isTaken = event.target.matches(action === "play" ? "input:not([type=range]), button" : "input");
    if (!action || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
    const button = this.dialog.querySelector(`[data-do=${action}]`);
    event.preventDefault();
    if (button.offsetParent) this.press(button);
  }

  close() {
    this.aborter.abort();
    this.player.pause();
    URL.revokeObjectURL(this.video.src);
    this.video.removeAttribute("src");
    this.video.load();
    URL.revokeObjectURL(this.still.src);
    for (const element of [this.video, this.still]) element.remove();
    for (const button of this.dialog.querySelectorAll("button")) button.disabled = false;
    this.dialog.close();
    viewer = null;
  }

  async press(button) {
    if (!button) return;
    const action = button.dataset.do;
    if (action !== "play" && !action.startsWith("mark")) this.pause();
    button.disabled = /^(ask|save)/.test(action);
    await this.attempt(() => this[action]());
    button.disabled = false;
  }

  pause() {
    if (this.isPlaying) this.go(this.playedTo);
  }

  play() {
    if (this.isPlaying) return this.pause();
    const isAtEnd = this.position > this.about.duration - 0.2;
    this.wanted = null;
    this.dialog.classList.add("playing");
    this.player.play(isAtEnd ? 0 : this.position);
  }

  back = () => this.step(-1);
  forward = () => this.step(1);

  step(count) {
    if (this.about.duration) this.go(this.position, (this.wanted?.step ?? 0) + count);
    else this.go(Math.min(Math.max(this.position + count, 1), this.about.pages));
  }

  go(position, step = 0) {
    const isVideo = Boolean(this.about.duration);
    this.player.pause();
    this.dialog.classList.remove("playing");
    this.drawPosition(isVideo ? position : Math.round(position));
    if (!step) this.player.seek(position);
    this.wanted = isVideo ? { time: position, step } : { page: this.position };
    this.fetching ??= this.attempt(() => this.fetchStill()).finally(() => (this.fetching = null));
  }

  // One request at a time, and only the latest position counts.
  async fetchStill() {
    for (let wanted; (wanted = this.wanted);) {
      const reply = await fetchOrExplain(this.address("frame", { ...wanted, edge: VIEWER_EDGE }), this.aborter.signal);
      const picture = await reply.blob();
      URL.revokeObjectURL(this.still.src);
      this.still.src = URL.createObjectURL(picture);
      await this.still.decode();
      const [width, height] = (this.size = reply.headers.get("x-size").split("x").map(Number));
      this.picture.style.setProperty("--shape", width / height);
      this.dialog.querySelector("h2").replaceChildren(this.about.file.name, make("small", {}, `${width}×${height}`));
      this.dialog.classList.remove("loading");
      this.still.alt = this.about.file.name;
      this.drawCrop();
      if (wanted !== this.wanted) continue;
      if (this.about.duration) this.drawPosition(Number(reply.headers.get("x-time")));
      this.dialog.classList.remove("live");
      this.wanted = null;
    }
  }

  drawPosition(position) {
    this.fields.position.value = this.position = position;
    const { duration, pages } = this.about;
    this.dialog.querySelector("output").textContent = duration
      ? `${exactTime(Number(position.toFixed(2)))} / ${formatTime(duration)}`
      : `${position} / ${pages}`;
  }

  drag(down) {
    if (down.button || !down.isPrimary || !this.size) return;
    this.pause();
    const { picture } = this;
    const pixel = ({ clientX, clientY }) => {
      const { left, top, width, height } = picture.getBoundingClientRect();
      const shares = [(clientX - left) / width, (clientY - top) / height];
      return shares.map((share, axis) => Math.round(Math.min(Math.max(share, 0), 1) * this.size[axis]));
    };
    const [x, y] = pixel(down);
    picture.setPointerCapture(down.pointerId);
    picture.onlostpointercapture = () => (picture.onpointermove = null);
    picture.onpointermove = (move) => {
      if (!move.isPrimary || Math.hypot(move.clientX - down.clientX, move.clientY - down.clientY) < LEAST_DRAG) return;
      const [toX, toY] = pixel(move);
      if (toX === x || toY === y) return;
      this.fields.crop.value = [Math.min(x, toX), Math.min(y, toY), Math.abs(toX - x), Math.abs(toY - y)];
      this.drawCrop();
    };
  }

  drawCrop() {
    const crop = this.crop.split(/[,，]/).map(Number);
    const isWhole = crop.length !== 4 || crop.some(Number.isNaN);
    this.dialog.classList.toggle("cropped", !isWhole);
    if (isWhole || !this.size) return;
    const [left, top, width, height] = crop.map((pixels, place) => `${(100 * pixels) / this.size[place % 2]}%`);
    Object.assign(this.picture.querySelector(".chosen-part").style, { left, top, width, height });
  }

  get crop() {
    return this.fields.crop.value.trim();
  }

  get range() {
    return { start: this.fields.start.value.trim(), end: this.fields.end.value.trim() };
  }

  get here() {
    return this.about.duration ? { time: this.position } : this.about.pages ? { page: this.position } : {};
  }

  clear() {
    this.fields.crop.value = "";
    this.drawCrop();
  }

  markStart = () => this.mark(this.fields.start);
  markEnd = () => this.mark(this.fields.end);

  async mark(field) {
    await this.fetching;
    field.value = exactTime(this.playedTo);
  }

  // The file with the box that is drawn, once the server has found that it lies within the picture.
  async part(/** @type {FileSelection} */ selection = {}) {
    if (!this.crop) return partOf(this.about.file, selection);
    await fetchOrExplain(this.address("about", { ...this.here, crop: this.crop }), this.aborter.signal);
    return partOf(this.about.file, { ...selection, crop: this.crop.split(/[,，]/).map(Number) });
  }

  async askFrame() {
    await this.fetching;
    const { time, page } = this.here;
    await askAboutPart(await this.part({ time, pages: String(page ?? "") }), {}, this.inBox);
  }

  async askRange() {
    await askAboutPart(await this.part(), this.range, this.inBox);
  }

  async scan() {
    const { selection } = await this.part();
    const [{ crop }, file] = [selection, partOf(this.about.file, {})];
    const names = [crop ? `${file.name} [${crop}]` : file.name];
    openScanDialog(names, { files: [file], crop }, this.range, { files: this.inBox ? [this.inBox] : [] });
  }

  saveFrame = () => Promise.resolve(this.fetching).then(() => this.download("frame", this.here));
  saveRange = () => this.download("clip", this.range);

  async download(task, values) {
    const waiting = parse(markup.saving);
    this.dialog.querySelector(".outcome").replaceChildren(waiting);
    await saveFrom(this.address(task, { ...values, crop: this.crop }), this.aborter.signal);
    waiting.remove();
  }
}

/** The attachment in the player beside a button, and what is on show of it: its poster has its crop. */
async function inPlayer(/** @type {Element} */ button) {
  const player = playerOf(button.closest("figure").querySelector("video"));
  player.pause();
  const { address } = player;
  const { file } = await (await fetchOrExplain(address("about"))).json();
  const crop = player.isUntouched ? file.selection.crop : undefined;
  return { address, file, shown: { time: await player.shown(), crop } };
}

addTools({
  lookCloser: (button) => inPlayer(button).then(({ address, shown }) => openViewer(address, shown)),
  askAboutFrame: (button) => inPlayer(button).then(({ file, shown }) => askAboutPart(partOf(file, shown))),
});

on("click", "[data-viewer]", ({ dataset }, click) => {
  if (click.ctrlKey || click.metaKey || click.shiftKey) return;
  click.preventDefault();
  const time = dataset.time ?? dataset.at;
  openViewer(addressOf(dataset.viewer, { track: dataset.track }), { time: time && Number(time), pages: dataset.page });
});
