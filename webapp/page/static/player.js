// Plays a video from one of the times that the model was shown.
import { $, on } from "./dom.js";
import { words } from "./options.js";

/** @typedef {HTMLVideoElement & {origin?: number, request?: object}} Video */

const CLIP_SECONDS = 20;

export const isCopy = (/** @type {Video} */ video) => video.src.endsWith(".mp4");

/** The server makes a playable copy of an animation or a short clip. Returns whether the video had not tried it yet. */
function useCopy(/** @type {Video} */ video) {
  if (isCopy(video)) return false;
  video.src += ".mp4";
  return true;
}

async function metadataOf(/** @type {Video} */ video) {
  while (!video.readyState && !(video.error && isCopy(video))) await new Promise((resolve) => setTimeout(resolve, 50));
}

const firstByte = (/** @type {string} */ address) => fetch(address, { headers: { range: "bytes=0-0" } });

/**
 * Our times count from the first frame, while a browser plays by the file's own timestamps, which may start later.
 * @param {Video} video @param {number} seconds
 */
export async function play(video, seconds, reveal = true) {
  if (reveal) video.scrollIntoView({ block: "nearest", behavior: "smooth" });
  video.origin = 0;
  video.closest("figure").classList.remove("cut");
  let time = seconds + 0.001; // times are rounded, and must not fall on the frame before
  const mine = (video.request = {});
  await metadataOf(video);
  if (!isCopy(video)) {
    const origin = await fetch(`${video.src}.origin`).then(
      (reply) => (reply.ok ? reply.json() : 0),
      () => 0,
    );
    // Chromium takes some MP4s that start late for shorter than they are.
    if (origin + time > video.duration && origin > 1 && (await firstByte(`${video.src}.mp4`)).ok) {
      useCopy(video);
      await metadataOf(video);
    } else time += video.origin = origin;
  }
  if (video.request !== mine) return; // another moment was chosen meanwhile
  video.closest("figure").classList.toggle("failed", Boolean(video.error));
  video.currentTime = time;
  video.play().catch(() => {});
}

/**
 * Plays a stretch that the server cuts out and encodes, for what a browser cannot play as it is.
 * @param {Video} video @param {string} address Of a clip, with a query. @param {number} seconds
 */
export function playClip(video, address, seconds, length = CLIP_SECONDS) {
  video.request = {};
  video.origin = -seconds;
  video.closest("figure").classList.remove("failed");
  video.closest("figure").classList.add("cut");
  video.src = `${address}&start=${seconds.toFixed(3)}&end=${(seconds + length).toFixed(3)}&as=.mp4`;
  video.play().catch(() => {});
}

/** A file under --media-dir may have moved, which the server says in words. */
async function explain(/** @type {Video} */ video) {
  const reply = await firstByte(video.src).catch(() => null);
  const error = reply?.status === 404 ? (await reply.json()).error : null;
  const [figure, hasMoved] = [video.closest("figure"), error?.code === "moved"];
  figure.querySelector(".unplayable").textContent = hasMoved ? error.message : words.unplayable;
  if (hasMoved) figure.classList.add("failed");
}

document.addEventListener(
  "error",
  ({ target }) => {
    if (target instanceof HTMLVideoElement && target.matches(".files video, .player video") && !useCopy(target))
      explain(target);
  },
  true,
);
on("click", "button[data-play]", ({ dataset }) => play($(`#${dataset.play}`), Number(dataset.time)));
