// What the page does without the server: copying, saving, playing, dropping and scrolling.
// layout.py joins this with the other scripts, and supplies `options`.
const $ = (selector) => document.querySelector(selector);
const { gradio } = options; // what the scripts need to know of Gradio, from gradio_internals.py

// Makes an element. A string among its children becomes text, never markup.
function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const phrase = (name, values) => options.words[name].replace(/\{(\w+)\}/g, (_, field) => values[field]);

function save(name, text) {
  const link = Object.assign(document.createElement("a"), { download: name });
  link.href = URL.createObjectURL(new Blob([text]));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 10000);
}

async function copy(button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(button.dataset.copy);
  else {
    // Plain HTTP beyond localhost has no clipboard API.
    const field = Object.assign(document.createElement("textarea"), { value: button.dataset.copy });
    document.body.append(field);
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  const label = (button.dataset.label ??= button.textContent);
  button.textContent = button.dataset.done;
  setTimeout(() => (button.textContent = label), 1200);
}

// The server makes a playable copy of an animation or a short clip. Returns whether the video had not tried it yet.
function useCopy(video) {
  if (video.src.endsWith(".mp4")) return false;
  video.src += ".mp4";
  return true;
}

function metadataOf(video) {
  return new Promise((resolve) => {
    const check = () =>
      video.readyState || (video.error && video.src.endsWith(".mp4")) ? resolve() : setTimeout(check, 50);
    check();
  });
}

// A strip counts from the first frame, while a browser plays by the file's own clock, which may start later.
async function play(video, seconds, reveal = true) {
  if (reveal) video.scrollIntoView({ block: "nearest", behavior: "smooth" });
  video.origin = 0;
  let time = seconds + 0.001; // times are rounded, and must not fall on the frame before
  const turn = (video.turn = {});
  await metadataOf(video);
  if (!video.src.endsWith(".mp4")) {
    const origin = await fetch(`${video.src}.origin`).then(
      (reply) => (reply.ok ? reply.json() : 0),
      () => 0,
    );
    // Chromium takes some late MP4s for shorter than they are.
    if (
      origin + time > video.duration &&
      origin > 1 &&
      (await fetch(`${video.src}.mp4`, { headers: { range: "bytes=0-0" } })).ok
    ) {
      useCopy(video);
      await metadataOf(video);
    } else time += video.origin = origin;
  }
  if (video.turn !== turn) return; // another moment was chosen meanwhile
  video.closest("figure").classList.toggle("failed", Boolean(video.error));
  video.currentTime = time;
  video.play().catch(() => {});
}

// A file under --media-dir may have moved, which the server says in words.
async function explain(video) {
  const reply = await fetch(video.src, { headers: { range: "bytes=0-0" } }).catch(() => null);
  const { error } = reply?.status === 404 ? await reply.json() : {};
  const [figure, hasMoved] = [video.closest("figure"), error?.code === "moved"];
  figure.querySelector(".unplayable").textContent = hasMoved ? error.message : options.words.unplayable;
  if (hasMoved) figure.classList.add("failed");
}

document.addEventListener(
  "error",
  ({ target }) => target.matches?.(".files video, .player video") && (useCopy(target) || explain(target)),
  true,
);
document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  if ("copy" in button.dataset) copy(button);
  if (button.dataset.save) save(button.dataset.save, button.dataset.text);
  if (button.dataset.play) play(document.getElementById(button.dataset.play), Number(button.dataset.time));
});

// A file dropped anywhere goes into the box, instead of replacing the page.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (event.defaultPrevented || !event.dataTransfer.files.length) return;
  event.preventDefault();
  const input = $(gradio.files);
  input.files = event.dataTransfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
});

// Follow the answer as it grows, unless the reader has scrolled up.
let following = true;
let lastTop = 0;
document.addEventListener(
  "scroll",
  ({ target }) => {
    if (target.id !== "scroller") return;
    const atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 40;
    following = atEnd || (following && target.scrollTop >= lastTop);
    lastTop = target.scrollTop;
  },
  true,
);
// Unfolding a stored answer's reasoning must not carry the reader past it.
document.addEventListener("click", ({ target }) => (following &&= !target.closest("#transcript summary")));
const sizes = new ResizeObserver(() => following && follow($("#scroller")));

// A scan has its progress and its summary at the top, so following stops there.
function follow(scroller) {
  const scan = !$("#live .entry, #live .problem") && $("#transcript .entry:last-child .scan");
  const topOf = (element) => element.getBoundingClientRect().top;
  scroller?.scrollTo(0, scan ? scroller.scrollTop + topOf(scan) - topOf(scroller) : scroller.scrollHeight);
}

// Where the window is too narrow for a sidebar beside the chat, it starts closed.
for (const [id, width] of Object.entries({ saved: 1100, settings: 900 })) {
  if (innerWidth >= width) continue;
  const closing = setInterval(() => {
    const toggle = $(`#${id}${gradio.openToggle}`);
    toggle?.click();
    if (toggle) clearInterval(closing);
  }, 20);
}

// Gradio leaves these without a name of their own.
function nameControls() {
  for (const [id, label] of Object.entries(options.sidebars))
    $(`#${id} ${gradio.toggle}`)?.setAttribute("aria-label", label);
  for (const button of document.querySelectorAll(gradio.buttons))
    button.setAttribute("aria-label", button.textContent.trim());
  const box = $(gradio.text);
  box?.setAttribute("aria-label", box.placeholder);
}
new MutationObserver(nameControls).observe(document.body, { childList: true, subtree: true });
nameControls();
