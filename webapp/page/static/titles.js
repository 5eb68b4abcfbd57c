// The list of saved conversations: its dates, its search, and showing more of it.
import { drawParts } from "./conversation.js";
import { $$, debounce, on, onRedraw } from "./dom.js";
import { options } from "./options.js";
import { lookAgain } from "./server.js";
import { addTools } from "./tools.js";

const TYPING_MS = 200;

/** What this tab has of the list, and wants of it. It goes with each look. */
export const titles = { version: "", search: "", pages: 1 };

/** @param {{version: string, html: string}} changed */
export function drawTitles({ version, html }) {
  titles.version = version;
  drawParts({ titles: html });
}

onRedraw(() => {
  for (const time of $$("#titles time:empty")) {
    const [date, language] = [
      new Date(time.dateTime),
      navigator.languages.find((one) => one.startsWith(options.language)),
    ];
    time.textContent = date.toLocaleString(language ?? options.language, { dateStyle: "medium", timeStyle: "short" });
  }
});

on("input", "#titles [name=search]", (field) => {
  Object.assign(titles, { search: field.value.slice(0, 1000), pages: 1 });
  debounce("titles", TYPING_MS, lookAgain);
});

addTools({
  moreTitles() {
    titles.pages++;
    lookAgain();
  },
});
