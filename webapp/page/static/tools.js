// What the buttons in the server's HTML do. A button names its handler in `data-tool`.
import { showProblem } from "./conversation.js";
import { make, on, save } from "./dom.js";
import { lookAgain, request } from "./server.js";

/** @type {Record<string, (button: any) => unknown>} */
const tools = {
  close: (button) => button.closest("dialog").close(),
  toggleDetails(button) {
    const details = button.closest(".entry").querySelector(".about");
    details.hidden = !details.hidden;
    button.ariaExpanded = String(!details.hidden);
  },
};

/** An error that a handler throws is shown under the conversation. @param {typeof tools} handlers */
export const addTools = (handlers) => void Object.assign(tools, handlers);

on("click", "button[data-tool]", async (button) => {
  try {
    await tools[button.dataset.tool](button);
  } catch (error) {
    showProblem(error.message);
  }
});

/** Returns the server's answer, or null after showing why there is none. @param {string} kind @param {object} [fields] */
export async function act(kind, fields) {
  showProblem("");
  try {
    return await request(kind, fields);
  } catch (error) {
    showProblem(error.message);
    return null;
  } finally {
    lookAgain();
  }
}

on("click", "button[data-save]", ({ dataset }) => save(dataset.save, dataset.text));

on("click", "button[data-copy]", async (button) => {
  if (navigator.clipboard) await navigator.clipboard.writeText(button.dataset.copy);
  else {
    // Plain HTTP beyond localhost has no clipboard API.
    const field = make("textarea", { value: button.dataset.copy });
    document.body.append(field);
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1200);
});
