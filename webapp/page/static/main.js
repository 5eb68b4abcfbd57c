// Starts the page. What it exports is what layout.py and panel.py wire to Gradio's controls.
import "./box.js";
import { offerCameras } from "./cameras.js";
import { look } from "./chat.js";
import { place, setUpLive } from "./conversation.js";
import { $ } from "./dom.js";
import { textField } from "./draft.js";
import "./scan.js";
import "./search.js";
import { startFollowing } from "./scroll.js";

export { signalWhenSettled } from "./dom.js";
export { changeControls, generationFilled, prefer } from "./generation.js";
export { attachRecording } from "./uploads.js";

function start() {
  if (!["transcript", "live", "chips"].every(place) || !$("#viewer")) return void setTimeout(start, 20);
  setUpLive();
  startFollowing();
  offerCameras();
  for (const name of ["visibilitychange", "shardchat:look"]) document.addEventListener(name, () => look());
  addEventListener("focus", () => look());
  if (matchMedia("(pointer: fine)").matches) textField().focus();
  look();
}
start();
