// Who is signed in, and the operator's view of the queue and of usage.
import { drawParts } from "./conversation.js";
import { $, fill, make, parse, sayInDialog } from "./dom.js";
import { markup, options, words } from "./options.js";
import { post, startAfresh, tab } from "./server.js";
import { addTools } from "./tools.js";

const ACTIVITY_MS = 1000;
const signOuts = new BroadcastChannel(`shardchat-sign-out${options.root}`); // reaches this browser's other tabs

/** Returns the tag of whoever is signed in. @returns {Promise<string>} */
export async function drawAccount() {
  const { html, tag } = await post("account", {});
  drawParts({ account: html });
  return tag;
}

// A browser keeps a password that it asked for itself, until another is accepted in its place.
function forgetPassword() {
  return new Promise((resolve) => {
    const call = Object.assign(new XMLHttpRequest(), { onloadend: resolve, timeout: 3000 });
    call.open("GET", `${options.root}/page/forget`, true, "signed-out", "");
    call.send();
  });
}

async function signOut() {
  tab.hasSignedOut = true;
  await post("sign-out", {}).catch((error) => {
    tab.hasSignedOut = false;
    throw error;
  });
  signOuts.postMessage(null);
  await forgetPassword();
  startAfresh();
}

signOuts.onmessage = () => {
  tab.hasSignedOut = true;
  startAfresh();
};

// A row keeps its element, so that its Cancel button is not replaced in the middle of a click.
function drawRequests(body, requests) {
  const rows = new Map([...body.rows].map((row) => [row.dataset.id, row]));
  for (const [id, row] of rows) if (!requests.some((one) => one.id === id)) row.remove();
  requests.forEach(({ id, cells }, number) => {
    let row = rows.get(id);
    if (!row) {
      const onclick = () => post(`cancel/${id}`, {}).catch((error) => sayInDialog($("#activity"), error.message));
      const ariaLabel = `${words.cancel}: ${cells[0]}, ${cells[1]}`;
      const cancel = make("td", {}, make("button", { onclick, ariaLabel }, words.cancel));
      row = make("tr", { title: id }, ...cells.map(() => make("td")), cancel);
      row.dataset.id = id;
    }
    cells.forEach((text, column) => (row.cells[column].textContent = text));
    if (body.rows[number] !== row) body.insertBefore(row, body.rows[number] ?? null);
  });
}

async function showActivity() {
  const dialog = parse(markup.activity);
  const [requests, usage, note] = ["tbody", ".usage", ".note"].map((selector) => dialog.querySelector(selector));
  dialog.onclose = () => dialog.remove();
  dialog.onclick = ({ clientX: x, clientY: y, target }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    if (target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
  };
  $("#chat").append(dialog);
  dialog.showModal();
  const say = (text) => note.textContent !== text && note.replaceChildren(text); // a screen reader tells each change
  while (dialog.open) {
    try {
      const seen = await post("activity", {});
      drawRequests(requests, seen.requests);
      fill(usage, seen.usage);
      say(seen.requests.length ? "" : words.idle);
    } catch (error) {
      say(error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, ACTIVITY_MS));
  }
}

addTools({ signOut, showActivity });
addEventListener("focus", () => drawAccount().catch(() => {}));
