// What the server tells the scripts as the page loads, in the page's language.
export const options = window.shardchatOptions;
export const { gradio, markup, words } = options;

/** One of the `words`, with its braces filled in. @param {string} name @param {Record<string, any>} values */
export const phrase = (name, values) => words[name].replace(/\{(\w+)\}/g, (_, field) => values[field]);
