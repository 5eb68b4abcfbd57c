// The dialog that corrects a video's time of day.
import { $, sayInDialog } from "./dom.js";
import { words } from "./options.js";

/**
 * `apply` takes the typed time, and throws if the server refuses it.
 * @param {string} said @param {string} value @param {(clock: string) => Promise<unknown>} apply
 */
export function openClockDialog(said, value, apply) {
  const [dialog, form] = [$("#clock-dialog"), $("#clock-dialog form")];
  form.querySelector(".chosen").textContent = said || words.noClock;
  form.clock.value = value;
  form.onsubmit = (event) => {
    event.preventDefault();
    apply(form.clock.value.trim()).then(
      () => dialog.close(),
      (error) => sayInDialog(dialog, error.message),
    );
  };
  sayInDialog(dialog, "");
  dialog.showModal();
}
