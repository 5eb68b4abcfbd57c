// Finding, making and filling elements. Only HTML from the server's templates is ever parsed as markup.

/** @param {string} selector @returns {any} */
export const $ = (selector) => document.querySelector(selector);

/** @param {string} selector @param {ParentNode} within @returns {any[]} */
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

/**
 * A string among the children becomes text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @template {object} Properties
 * @param {Tag} tag @param {Properties} [properties] @param {...(Node | string)} children
 */
export function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The first element of some HTML. @param {string} html @returns {any} */
export const parse = (html) => make("template", { innerHTML: html }).content.firstElementChild;

/** The HTML that each element was last given. @type {WeakMap<Element, string>} */
export const drawn = new WeakMap();

/** @param {Element} element @param {string} html */
export function fill(element, html) {
  if (element && drawn.get(element) !== html) drawn.set(element, (element.innerHTML = html));
}

/** It also serves elements that are added later. @param {string} selector @param {(element: any, event: any) => void} handler */
export function on(name, selector, handler) {
  document.addEventListener(name, (event) => {
    const element = event.target instanceof Element && event.target.closest(selector);
    if (element) handler(element, event);
  });
}

/** The handler runs after every change to the page, so it must change nothing that is right already. */
export function onRedraw(/** @type {() => void} */ handler) {
  new MutationObserver(handler).observe(document.body, { childList: true, subtree: true });
}

/** An empty message clears the holder. @param {Element} holder @param {string} message */
export function sayIn(holder, message) {
  holder?.replaceChildren(...(message ? [make("p", { className: "problem", role: "alert" }, message)] : []));
}

/** @param {Element} dialog @param {string} message */
export const sayInDialog = (dialog, message) => sayIn(dialog.querySelector(".outcome"), message);

/** @param {string} name @param {BlobPart} content */
export function save(name, content) {
  const link = make("a", { download: name, href: URL.createObjectURL(new Blob([content])) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10000);
}

/** Raises the event that widgets.py made under this name, once Gradio has put it on the page. */
export function signal(/** @type {string} */ name, /** @type {object} */ data = undefined) {
  if (window.shardchatSignals?.[name]) window.shardchatSignals[name](data);
  else setTimeout(() => signal(name, data), 50);
}

const debouncing = new Map(); // timers, by name

/**
 * Does `work` once for a burst of calls with this name, `ms` after the last of them.
 * @param {string} name @param {number} ms @param {() => void} work
 */
export function debounce(name, ms, work) {
  clearTimeout(debouncing.get(name));
  debouncing.set(name, setTimeout(work, ms));
}

export const signalWhenSettled = (/** @type {string} */ name) => debounce(`signal ${name}`, 50, () => signal(name));
