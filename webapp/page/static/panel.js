// Keeps Gradio's controls in the settings panel from changing what was typed into them.
import { on } from "./dom.js";

/** The handler runs before Gradio's own, which it can stop. @param {(element: any, event: any) => void} handler */
function before(/** @type {string} */ name, /** @type {string} */ selector, handler) {
  const listener = (/** @type {Event} */ event) => {
    const element = event.target instanceof Element && event.target.closest(selector);
    if (element) handler(element, event);
  };
  document.addEventListener(name, listener, true);
}

// Enter would take the first model whose name contains the text. It takes the text, unless an arrow has chosen a model.
on("input", ".any-name", (list) => list.classList.add("typed"));
on("focusout", ".any-name", (list) => list.classList.remove("typed"));
before("keydown", ".any-name.typed", (list, event) => {
  if (event.isComposing) return event.stopPropagation();
  if (event.key === "Enter" || event.key === "ArrowDown") event.stopPropagation();
  if (event.key === "Enter") event.target.blur();
  if (event.key === "ArrowDown" || event.key === "ArrowUp") list.classList.remove("typed");
});

// A slider would move a number that is out of its range to the nearer end. The server refuses it instead.
before("blur", "#settings input[type=number]", (_, event) => event.stopPropagation());
