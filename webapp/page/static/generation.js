// The user's own generation settings, which follow the operator's defaults wherever they have not been changed.
import { showProblem } from "./conversation.js";
import { withFields } from "./draft.js";
import { options } from "./options.js";
import { request } from "./server.js";

let preferences = null; // as the server has them, once the panel is filled in
let defaults = null; // the operator's, as the controls hold them
let saving = Promise.resolve(); // changes are saved one after another, so that the last one stands

export function generationFilled(...values) {
  preferences = Object.fromEntries(options.generation.map((name, number) => [name, values[number]]));
}

/** @param {string} name @param {unknown} value */
export function prefer(name, value) {
  if (!preferences || preferences[name] === value) return;
  preferences[name] = value;
  saving = saving
    .then(() => preferences[name] === value && request("prefer", { target: name, generation: { [name]: value } }))
    .catch((error) => showProblem(error.message));
}

/** A control that holds the old default takes the new one. @param {Fields["generation"]} latest */
export function followDefaults(latest) {
  const differs = (name) => latest[name] !== defaults[name];
  if (!defaults || !preferences) defaults = latest;
  if (!options.generation.some(differs)) return;
  withFields(({ generation }) => {
    for (const name of options.generation.filter(differs))
      if (generation[name] === defaults[name]) generation[name] = preferences[name] = latest[name];
    defaults = latest;
  });
}

/**
 * Only what departs from the defaults is sent, so the rest follows them even before this tab has heard of a change.
 * @param {Fields["generation"]} generation
 */
export function ownSettings(generation) {
  const own = Object.entries(generation).filter(([name, value]) => value !== defaults?.[name]);
  return preferences && Object.fromEntries(own);
}

/** The user's own settings as they were last changed, for the moments when there is no time to ask Gradio. */
export const settingsInForce = () => preferences && ownSettings(preferences);
