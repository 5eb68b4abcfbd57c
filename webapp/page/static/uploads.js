// Brings files into the box: chosen, dropped, pasted or recorded. They keep the order in which they were given.
import { showProblem } from "./conversation.js";
import { $, on, parse } from "./dom.js";
import { box, write } from "./draft.js";
import { gradio, markup, options, phrase, words } from "./options.js";
import { addTools } from "./tools.js";

/** It gives whether every file that has been added since the last pause has arrived. @type {Promise<boolean>} */
let queue = null;

/** Waits for the files that are on their way, and gives whether they all arrived. */
export const uploadsDone = () => queue ?? true;

/** @param {Iterable<File>} files */
function upload(files) {
  for (const file of files) {
    const card = parse(markup.uploading);
    const request = new XMLHttpRequest();
    card.querySelector(".name").textContent = file.name;
    card.querySelector("button").onclick = () => {
      card.remove();
      request.abort();
    };
    request.upload.onprogress = ({ loaded, total }) => (card.querySelector("progress").value = loaded / total);
    $("#box .uploads").append(card);
    const mine = Promise.resolve(uploadsDone()).then(async (hasAll) => {
      const hasArrived = card.isConnected && (await send(request, file));
      card.remove();
      if (queue === mine) queue = null;
      return hasAll && hasArrived;
    });
    queue = mine;
  }
}

/** @param {XMLHttpRequest} request @param {File} file */
async function send(request, file) {
  const refuse = (/** @type {string} */ cause) => showProblem(phrase("notUploaded", { name: file.name, cause }));
  if (file.size > options.maxUpload) {
    refuse(words.tooLarge);
    return false;
  }
  const form = new FormData();
  form.append("files", file);
  request.open("POST", options.root + gradio.upload);
  request.responseType = "json";
  const ending = await new Promise((resolve) => {
    request.onload = request.onerror = request.onabort = ({ type }) => resolve(type);
    request.send(form);
  });
  if (request.status === 200) write({ files: [...box.files, { path: request.response[0], orig_name: file.name }] });
  else if (ending !== "abort") refuse(request.response?.error?.message ?? words.uploadFailed);
  return request.status === 200;
}

addTools({ attach: () => $("#box input[type=file]").click() });

on("change", "#box input[type=file]", (input) => {
  upload([...input.files]);
  input.value = ""; // else choosing the same file again would do nothing
});

// A spreadsheet's cells come as a picture and as text, and the text is what was meant.
on("paste", "#box textarea", (_, paste) => {
  const { files, types } = paste.clipboardData;
  if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  paste.preventDefault();
  upload(files);
});

// A file that is dropped anywhere goes into the box, instead of replacing the page.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.defaultPrevented || !event.dataTransfer.files.length) return;
  event.preventDefault();
  upload(event.dataTransfer.files);
});

/** Gradio calls it with the webcam's clip, which it then clears. @param {{path: string}} file */
export function attachRecording(file) {
  if (!file?.path) return gradio.unchanged;
  write({ files: [...box.files, { path: file.path, orig_name: `webcam${file.path.match(/\.\w+$/)?.[0] ?? ""}` }] });
  return null;
}
