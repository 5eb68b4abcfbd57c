// Starting a scan, and what can be done with one: stopping, resuming, downloading, and asking about a stretch.
const NAMES_SHOWN = 3;

// `what` has the action's `files`, or the `target` that is attached already.
function openScanDialog(names, what, { start = "", end = "" } = {}) {
  const dialog = $("#scan-dialog");
  const form = dialog.querySelector("form");
  const first = names.slice(0, NAMES_SHOWN).join(", ");
  const count = names.length - NAMES_SHOWN;
  form.querySelector(".chosen").textContent = count > 0 ? phrase("more", { names: first, count }) : first;
  form.reset();
  [form.start.value, form.end.value] = [start, end];
  form.onsubmit = (event) => {
    event.preventDefault();
    startScan(dialog, what, Object.fromEntries(new FormData(form)));
  };
  sayInDialog(dialog, "");
  dialog.showModal();
}

async function startScan(dialog, what, { prompt, ...typed }) {
  const [button, begunIn] = [dialog.querySelector(".main"), shown];
  button.disabled = true;
  dialog.querySelector(".outcome").innerHTML = options.decoding;
  try {
    const generation = await withFields((fields) => ownSettings(fields.generation));
    const begun = await request("scan", { ...what, ...typed, text: prompt, generation });
    const taken = new Set(what.files?.map(({ path, url }) => path ?? url));
    withFields((fields) => {
      const files = fields.box.files.filter(({ path }) => !taken.has(path));
      if (files.length === fields.box.files.length) return;
      Object.assign(fields, { box: { ...fields.box, files }, start: "", end: "" });
      $(gradio.files).value = "";
    });
    if (shown === begunIn) shown.conversation = begun.conversation;
    dialog.close();
    showProblem("");
    following = true;
    look();
  } catch (error) {
    sayInDialog(dialog, error.message);
  }
  button.disabled = false;
}

// The videos in the box, or else the latest in the conversation, or else whatever is picked on the server.
async function scanWhatIsThere() {
  const { box, start, end } = await withFields((fields) => fields);
  const videos = box.files.filter((file) => !/^image\/(?!gif)/.test(file.mime_type)).map(forServer);
  const latest = [...document.querySelectorAll("[data-tool=scanAttached]")].at(-1);
  if (videos.length) openScanDialog(videos.map(({ name }) => name), { files: videos }, { start, end });
  else if (latest) TOOLS.scanAttached(latest);
  else if ($("#picker")) openPicker();
  else showProblem(options.words.noVideo);
}

// Seconds as "1:02:03.5".
function asTyped(seconds) {
  return seconds && clock(Number(seconds)) + (seconds.match(/\.\d+/)?.[0] ?? "");
}

// Puts a stretch's video and time range into the box, in place of the stretch that was there.
async function askAbout(target, { start, end }) {
  const draft = await act("stretch", { target, start: start.toFixed(3), end: end.toFixed(3) });
  if (!draft) return;
  await withFields((fields) => {
    const others = fields.box.files.filter((file) => !file.isStretch);
    const files = [...others, ...draft.files.map((file) => ({ ...file, isStretch: true }))];
    Object.assign(fields, { box: { ...fields.box, files }, start: asTyped(draft.start), end: asTyped(draft.end) });
  });
  if (draft.end) $(gradio.closedRange)?.click();
  $(gradio.text).focus();
}

const TOOLS = {
  scan: scanWhatIsThere,
  scanAttached: ({ dataset }) => openScanDialog([dataset.name], { target: dataset.file }),
  browse: openPicker,
  attachPicked,
  scanPicked() {
    const files = toScan().map(({ url, name }) => ({ url, name }));
    $("#picker").close();
    openScanDialog(files.map(({ name }) => name), { files });
  },
  close: (button) => button.closest("dialog").close(),
};

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button");
  if (button?.dataset.tool) TOOLS[button.dataset.tool](button);
  if (!button?.dataset.scanAction) return;
  const { scanAction, ending } = button.dataset;
  const file = await act(scanAction, { target: button.closest("[data-scan]").dataset.scan, text: ending });
  if (file?.name) save(file.name, file.text);
});
