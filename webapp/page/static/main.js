// Starts the page. What it exports is what layout.py and panel.py wire to Gradio's controls.
import { look } from "./chat.js";
import { place, setUpLive } from "./conversation.js";
import { $ } from "./dom.js";
import "./layout.js";
import "./scan.js";
import "./search.js";
import { startFollowing } from "./scroll.js";

export { attachRecording } from "./box.js";
export { cancelEdit, example, exportAs, open, remove, rename, send, stop } from "./chat.js";
export { signalWhenSettled } from "./dom.js";
export { changeFields, noteFiles } from "./draft.js";
export { generationFilled, prefer } from "./generation.js";

function start() {
  if (!["transcript", "live", "typed-range"].every(place) || !$("#viewer")) return void setTimeout(start, 20);
  setUpLive();
  startFollowing();
  for (const name of ["visibilitychange", "shardchat:look"]) document.addEventListener(name, () => look());
  addEventListener("focus", () => look());
  look();
}
start();
