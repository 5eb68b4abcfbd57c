// The conversation's model, and the one that it is compared with. They are there only where several are on offer.
import { on } from "./dom.js";
import { lookAgain, tab } from "./server.js";
import { act } from "./tools.js";

/** The box's chips and its prefetch follow the model. @param {Choice} choice */
export function setChoice(choice) {
  if (JSON.stringify(choice) === JSON.stringify(tab.choice)) return;
  tab.choice = choice;
  document.dispatchEvent(new Event("shardchat:draft"));
  lookAgain();
}

on("change", "#status select", (/** @type {HTMLSelectElement} */ field) => {
  const isNone = field.name === "compared" && !field.selectedIndex;
  const choice = { ...tab.choice, [field.name]: isNone ? null : field.value };
  setChoice(choice.compared === choice.model ? { ...choice, compared: null } : choice);
  if (tab.shown.conversation) act("choose");
});
