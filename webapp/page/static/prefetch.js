// Keeps the server told of what the box holds, so that the model reads it ahead. See webapp/chat/prefetches.py.
import { drawParts } from "./conversation.js";
import { debounce } from "./dom.js";
import { box, forServer, hasRange, randomKey, read } from "./draft.js";
import { settingsInForce } from "./generation.js";
import { options } from "./options.js";
import { post, tab } from "./server.js";

const WORKING_MS = 200;
const RESTING_MS = 2000;
const TYPING_MS = 400;

let boxKey = randomKey();
let told = ""; // what the server was last told of this box, unless that was that it is empty
let isTelling = false;
let timer;

function content() {
  const [files, range] = [box.files.map(forServer), read().range];
  if (!files.length && !hasRange(range)) return "";
  const { conversation } = tab.shown;
  const settings = { generation: settingsInForce(), choice: tab.choice };
  return JSON.stringify({ conversation, replaces: box.editing?.id, files, range, ...settings });
}

/** One request is under way at a time, so that the server never ends on an older state of the box. */
async function tell() {
  const [key, now] = [boxKey, content()];
  if (isTelling || (!now && !told)) return;
  clearTimeout(timer);
  isTelling = true;
  told = now;
  const reply = await post("prefetch", { ...JSON.parse(now || "{}"), box_key: key }).catch(() => ({ html: "" }));
  isTelling = false;
  if (key !== boxKey || now !== content()) return tell();
  drawParts({ prefetch: reply.html });
  timer = setTimeout(tell, reply.working ? WORKING_MS : RESTING_MS);
}

function follow(/** @type {number} */ delay) {
  if (content() === told) return;
  clearTimeout(timer);
  drawParts({ prefetch: "" });
  debounce("prefetch", delay, tell);
}

/** The key of the box that is being sent. From now on the box is another. */
export function takeBoxKey() {
  const sent = boxKey;
  [boxKey, told] = [randomKey(), ""];
  drawParts({ prefetch: "" });
  return sent;
}

document.addEventListener("shardchat:draft", () => follow(document.activeElement?.matches("input") ? TYPING_MS : 0));
addEventListener("pagehide", () => {
  if (told) navigator.sendBeacon(`${options.root}/page/prefetch`, JSON.stringify({ box_key: boxKey }));
});
