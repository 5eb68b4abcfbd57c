// Plays a video from any moment. Where the browser cannot, the server converts it, a few seconds at a time.
import { $, $$, on, parse, sayIn } from "./dom.js";
import { markup, words } from "./options.js";
import { fetchOrExplain } from "./server.js";
import { formatTime } from "./times.js";

const NUDGE = 0.001; // seconds. Times are rounded, and must not fall on the frame before
const LEAST_PIECE = 0.1; // seconds
/** @type {WeakMap<HTMLVideoElement, Player>} */
const players = new WeakMap();

/** @typedef {(task: string, values?: object) => string} Address Takes one of viewer_routes.py's tasks. */

/** @param {string} base @param {object} named The values that every task is given. @returns {Address} */
export function addressOf(base, named = {}) {
  return (task, values = {}) => {
    const given = Object.entries({ ...named, ...values }).filter(([, value]) => value);
    return `${base}/${task}?${new URLSearchParams(given)}`;
  };
}

export class Player {
  /** @type {Address} */
  address = null;
  duration = 0;
  /** The file's time when the element's is 0. Ours count from the first frame, and a browser's may start later. */
  offset = 0;
  inPieces = false;
  /** Whether the poster is still on show. */
  isUntouched = true;
  hasEnded = false;
  aborter = new AbortController();
  /** The signal of the `play` that is under way. @type {AbortSignal} */
  starting = null;
  /** @type {{time: number, blob: Promise<Blob>}} */
  next = null;
  onEnd = () => {};

  /** @param {HTMLVideoElement} video @param {Element} outcome Where it says that it waits, or why it cannot play. */
  constructor(video, outcome) {
    this.video = video;
    this.outcome = outcome;
    players.set(video, this);
  }

  /** @param {Address} address @param {number} duration */
  open(address, duration, src = address("original")) {
    this.pause();
    Object.assign(this, { address, duration, offset: 0, inPieces: false, facts: null });
    this.video.classList.remove("in-pieces");
    if (src) this.load(src);
  }

  load(/** @type {string} */ src) {
    URL.revokeObjectURL(this.video.src);
    this.video.src = src;
  }

  /** @returns {Promise<{origin: number, poster: number, track: number}>} */
  async start() {
    const { address } = this;
    const facts = this.facts ?? (await (await fetchOrExplain(address("start"))).json());
    if (address !== this.address) return facts;
    if (!this.inPieces) this.offset = -facts.origin;
    return (this.facts = facts);
  }

  get time() {
    return Math.min(Math.max(0, this.offset + this.video.currentTime), this.duration);
  }

  /** The time of the frame that is on show. */
  async shown() {
    const { poster } = await this.start();
    return this.isUntouched ? poster : this.time;
  }

  /** Also gives up whatever it was waiting for. */
  pause() {
    this.aborter.abort();
    this.aborter = new AbortController();
    this.next = null;
    this.video.pause();
    sayIn(this.outcome, "");
  }

  /** Plays from a time, and resolves once it has begun or has said why not. @param {number} time */
  async play(time, goesOn = true) {
    const { video, next } = this;
    if (next?.time !== time) this.pause();
    const { signal } = this.aborter;
    Object.assign(this, { isUntouched: false, hasEnded: false, starting: signal });
    pauseAllBut(video);
    try {
      const isReached = await this.reaches(time, signal);
      signal.throwIfAborted();
      if (isReached) this.seek(time);
      else await this.loadPiece(time, signal);
      if (goesOn && video.isConnected) video.play().catch(() => {});
    } catch (error) {
      if (!signal.aborted) sayIn(this.outcome, error.message);
    }
    if (this.starting === signal) this.starting = null;
  }

  /** Whether the browser can show a moment of the file itself. It plays only a file's first track. */
  async reaches(/** @type {number} */ time, /** @type {AbortSignal} */ signal) {
    const { video } = this;
    const { origin, track } = await this.start();
    const isLoading = () => !(this.inPieces || video.readyState || video.error || signal.aborted);
    while (isLoading()) await new Promise((resolve) => setTimeout(resolve, 50));
    if (this.inPieces || video.error || !video.videoWidth || track !== null) return false;
    return video.seekable.length > 0 && origin + time <= video.seekable.end(0) + LEAST_PIECE;
  }

  /** Shows a moment, if that is quick. */
  seek(/** @type {number} */ time) {
    if (!this.inPieces && this.video.readyState) this.video.currentTime = time - this.offset + NUDGE;
  }

  async fetchPiece(/** @type {number} */ time) {
    return (await fetchOrExplain(this.address("piece", { time }), this.aborter.signal)).blob();
  }

  async loadPiece(/** @type {number} */ time, /** @type {AbortSignal} */ signal) {
    const waiting = parse(markup.preparing);
    const timer = setTimeout(() => signal.aborted || this.outcome.replaceChildren(waiting), 200);
    try {
      const blob = await (this.next?.time === time ? this.next.blob : this.fetchPiece(time));
      signal.throwIfAborted();
      this.video.removeAttribute("poster"); // or it would flash between the pieces
      this.usePiece(time, URL.createObjectURL(blob), "auto");
    } finally {
      clearTimeout(timer);
      waiting.remove();
    }
  }

  /** @param {number} time @param {string} src @param {"auto" | "none"} preload */
  usePiece(time, src, preload) {
    Object.assign(this, { offset: time, inPieces: true, next: null });
    this.video.classList.add("in-pieces");
    this.video.preload = preload;
    this.load(src);
  }

  /** The time at which the next piece begins, or null if there is none. */
  get following() {
    const end = this.offset + this.video.duration;
    return this.inPieces && end < this.duration - LEAST_PIECE ? end : null;
  }

  /** Takes over from a browser that has failed. Nothing is converted until the video is played. */
  async fallBack() {
    const { address, video, aborter } = this;
    if (this.starting) return;
    try {
      if (this.inPieces) {
        await this.fetchPiece(this.offset); // throws the server's reason, if it has one
        throw new Error(words.unplayable);
      }
      const time = await this.shown();
      if (this.starting || this.inPieces || address !== this.address) return;
      if (!this.isUntouched && !video.paused) await this.play(time);
      else this.usePiece(time, address("piece", { time }), "none");
    } catch (error) {
      if (!aborter.signal.aborted) sayIn(this.outcome, error.message);
    }
  }

  events = {
    error: () => this.fallBack(),
    // A browser that lacks a picture's codec may play the sound alone, with no error.
    loadedmetadata: () => this.video.videoWidth || this.fallBack(),
    seeking: () => (this.isUntouched = false),
    play: async () => {
      if (this.hasEnded && this.inPieces && this.offset) return this.play(0); // and not only its last piece again
      if (!this.isUntouched) return;
      this.isUntouched = false;
      const facts = await this.start().catch(() => null);
      if (!this.inPieces && (facts?.poster || facts?.track)) this.play(facts.poster, !this.video.paused);
    },
    playing: () => {
      const time = this.following;
      if (time === null || this.next) return;
      this.next = { time, blob: this.fetchPiece(time) };
      this.next.blob.catch(() => {}); // the error is shown if the piece is wanted
    },
    ended: () => {
      this.hasEnded = this.following === null;
      return this.hasEnded ? this.onEnd() : this.play(this.following);
    },
  };
}

/** Pauses every other video, except for the webcam's picture. @param {EventTarget} [playing] */
export function pauseAllBut(playing) {
  for (const video of $$("video")) if (video !== playing && !video.srcObject) (players.get(video) ?? video).pause();
}

/** The player of a video in a conversation or a scan. @param {HTMLVideoElement} video */
export function playerOf(video) {
  if (players.has(video)) return players.get(video);
  const bar = parse(markup.playerBar);
  const [slider, label] = bar.querySelector(".seek").children;
  const player = new Player(video, bar.querySelector(".outcome"));
  video.after(bar);
  if (video.src) Object.assign(player, { address: addressOf(video.src), duration: Number(video.dataset.duration) });
  const draw = (time) => {
    Object.assign(slider, { max: player.duration, value: time, ariaValueText: formatTime(time) });
    label.textContent = `${formatTime(time)} / ${formatTime(player.duration)}`;
  };
  for (const name of ["loadstart", "timeupdate"])
    video.addEventListener(name, () => player.starting || slider.matches(":active") || draw(player.time));
  slider.oninput = () => draw(slider.valueAsNumber);
  slider.onchange = () => player.play(slider.valueAsNumber);
  return player;
}

/** Brings a video into view, and plays it. @param {HTMLVideoElement} video @param {number} time */
export function play(video, time) {
  video.scrollIntoView({ block: "nearest", behavior: "smooth" });
  playerOf(video).play(time);
}

// These events do not bubble.
for (const name of ["error", "loadedmetadata", "seeking", "play", "playing", "ended"]) {
  const handle = ({ target }) => {
    if (!(target instanceof HTMLVideoElement) || target.srcObject) return;
    if (name === "play" && !target.paused) pauseAllBut(target);
    const player = target.matches(".files video") ? playerOf(target) : players.get(target);
    player?.events[name]();
  };
  document.addEventListener(name, handle, true);
}
on("click", "button[data-play]", ({ dataset }) => play($(`#${dataset.play}`), Number(dataset.time)));
