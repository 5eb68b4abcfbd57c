// The user's own generation settings, which follow the operator's defaults wherever they have not been changed.
import { showProblem } from "./conversation.js";
import { $, debounce, make, on, signal } from "./dom.js";
import { gradio, options, words } from "./options.js";
import "./panel.js";
import { request, Unreachable } from "./server.js";
import { addTools } from "./tools.js";

const TYPING_MS = 400; // a number that is half typed may be refused, so that is said only after a pause

let preferences = null; // as the controls hold them, once the panel is filled in
let settled = {}; // what each control held when it was last left, to which a refused value goes back
let defaults = null; // the operator's, as the controls hold them
let saving = Promise.resolve(); // changes are saved one after another, so that the last one stands
const refusals = new Map(); // why the server did not take each setting's latest value
const waitingForControls = [];

/** Runs `change` on the values of the controls, which Gradio owns, and gives its result. */
function withControls(/** @type {(generation: Generation) => any} */ change) {
  return new Promise((resolve) => {
    waitingForControls.push((generation) => resolve(change(generation)));
    signal("fields");
  });
}

/** Gradio calls it with its controls' values, and puts back what it returns. */
export function changeControls(...values) {
  const generation = named(values);
  for (const change of waitingForControls.splice(0)) change(generation);
  return options.generation.map((name, at) => (generation[name] === values[at] ? gradio.unchanged : generation[name]));
}

const named = (values) => Object.fromEntries(options.generation.map((name, number) => [name, values[number]]));

export function generationFilled(...values) {
  preferences = named(values);
  settled = { ...preferences };
}

/** @param {string} name @param {unknown} value */
export function prefer(name, value) {
  if (!preferences || preferences[name] === value) return;
  preferences[name] = value;
  inTurn(async () => {
    if (preferences[name] !== value) return;
    await saveOrRefuse(name, value);
    await settle(name);
  });
}

function inTurn(/** @type {() => Promise<void>} */ work) {
  saving = saving.then(work).catch((error) => showProblem(error.message));
}

const save = (name, value) => request("prefer", { target: name, generation: { [name]: value } });

/** A refusal also takes back what was saved on the way to the value, such as the 50 of 5000. */
async function saveOrRefuse(/** @type {string} */ name, /** @type {unknown} */ value) {
  try {
    await save(name, value);
    refusals.delete(name);
  } catch (error) {
    if (error instanceof Unreachable) throw error;
    await save(name, settled[name]); // which fails too if the fault is the server's, and then the value stays
    refusals.set(name, error.message);
  }
  debounce("refusals", TYPING_MS, drawRefusals);
}

/** Puts each refusal under its control. */
function drawRefusals() {
  for (const name of options.generation) {
    const said = refusals.has(name) ? `${refusals.get(name)} ${words.notChanged}` : "";
    const [control, shown] = [$(`#own-${name}`), $(`#own-${name} > .problem`)];
    if (shown?.textContent === said) continue;
    shown?.remove();
    if (said) control.append(make("p", { className: "problem", role: "alert" }, said));
  }
}

/** A control that has been left shows the value that is in force. */
async function settle(/** @type {string} */ name) {
  if ($(`#own-${name} :focus`)) return;
  if (refusals.has(name)) await withControls((generation) => (generation[name] = preferences[name] = settled[name]));
  else if (preferences[name] !== null) settled[name] = preferences[name];
  else await withControls((generation) => (generation[name] = automatic()[name]));
}

const automatic = () => JSON.parse($("[data-automatic]").dataset.automatic);

on("focusout", "[id^=own-]", (control) => {
  const name = control.id.replace("own-", "");
  if (preferences && name in preferences) inTurn(() => settle(name));
});

function resetGeneration() {
  refusals.clear();
  drawRefusals();
  withControls((generation) => {
    for (const name of options.generation) generation[name] = defaults[name];
  });
}
addTools({ resetGeneration });

/** A control that holds the old default takes the new one. @param {Generation} latest */
export function followDefaults(latest) {
  const differs = (name) => latest[name] !== defaults[name];
  if (!defaults || !preferences) defaults = latest;
  if (!options.generation.some(differs)) return;
  withControls((generation) => {
    for (const name of options.generation.filter(differs))
      if (generation[name] === defaults[name]) generation[name] = preferences[name] = settled[name] = latest[name];
    defaults = latest;
  });
}

/**
 * Only what departs from the defaults is sent, so the rest follows them even before this tab has heard of a change.
 * @param {Generation} generation
 */
function ownSettings(generation) {
  const own = Object.entries(generation).filter(([name, value]) => value !== defaults?.[name]);
  return preferences && Object.fromEntries(own);
}

/** The user's own settings as the controls hold them now. */
export const settingsTyped = () => withControls(ownSettings);

/** The user's own settings as they were last changed, for the moments when there is no time to ask Gradio. */
export const settingsInForce = () => preferences && ownSettings(preferences);
