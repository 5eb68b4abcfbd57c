// One tab. The stored conversation is the truth: the tab sends actions, and keeps looking at what is stored.
const WRITING_MS = 100;
const IDLE_MS = 1500;
const HIDDEN_MS = 30000;
const KEEPALIVE_LENGTH = 2000; // so short a request is sent even if the tab closes; browsers allow 64 KiB of them

let shown = blank(new URLSearchParams(location.search).get("c") ?? "");
let asking = null; // the question that this tab sent, until its answer has ended
let preferences = null; // the generation settings as the server has them, once the panel is filled in
let defaults = null; // the operator's generation settings, as the controls hold them
let visitor = null; // the tag of whoever opened this tab
let hasSignedOut = false;
let loaded = null; // tells one load of a model from the next

function blank(conversation) {
  return { conversation, updated: 0, head: "", title: "", writing: "", settled: 0, thoughts: 0 };
}

async function post(route, body) {
  const wellFormed = (_, value) => value?.toWellFormed?.() ?? value;
  const text = JSON.stringify(body, wellFormed);
  let reply, answer;
  try {
    reply = await fetch(`${options.root}/page/${route}`, {
      method: "POST",
      body: text,
      headers: visitor === null ? {} : { "x-shardchat-visitor": visitor },
      keepalive: text.length < KEEPALIVE_LENGTH,
    });
    answer = await reply.json();
  } catch {
    throw new Error(options.words.unreachable);
  }
  if (reply.status === 401 && !hasSignedOut) startAfresh();
  if (!reply.ok) throw new Error(answer.problem ?? answer.error?.message ?? options.words.unreachable);
  return answer;
}

// Nothing stays on show once its owner is no longer signed in. The page then loads for whoever is, or asks who.
function startAfresh() {
  document.body.style.display = "none";
  location.replace(`${options.root}/`);
}

const request = (kind, fields) => post("act", { kind, conversation: shown.conversation, ...fields });

// Returns the server's answer, or null after showing why there is none.
async function act(kind, fields) {
  showProblem("");
  try {
    return await request(kind, fields);
  } catch (error) {
    showProblem(error.message);
    return null;
  } finally {
    look();
  }
}

let timer;
let looks = 0;
let lookedAtEverything = 0;

async function look(everything = true) {
  clearTimeout(timer);
  const mine = ++looks;
  try {
    if (visitor === null) await drawAccount();
    const { conversation, updated, writing, settled, thoughts } = shown;
    const had = { conversation, updated, writing, settled, thoughts };
    const seen = await post("look", { ...had, everything, hidden: document.hidden });
    if (mine !== looks) return;
    if (seen.refusal && seen.head === asking?.answer) return takeBack(seen.refusal);
    draw(seen);
  } catch (error) {
    if (mine !== looks) return;
    const line = paragraph(error.message, { role: "status" });
    line.insertAdjacentHTML("afterbegin", '<i class="dot failed"></i>');
    drawPart("status", line.outerHTML);
    everything = "failed";
  }
  if (everything) lookedAtEverything = Date.now();
  const pause = document.hidden ? HIDDEN_MS : shown.writing && everything !== "failed" ? WRITING_MS : IDLE_MS;
  timer = setTimeout(() => look(Date.now() - lookedAtEverything >= IDLE_MS - WRITING_MS), pause);
}

function draw(seen) {
  if ("conversation" in seen) {
    const { conversation, updated = 0, head = "", title = "" } = seen;
    if (title !== shown.title) withFields((fields) => (fields.title = title)); // else someone may be typing another
    Object.assign(shown, { conversation, updated, head, title });
    conversation ? drawEntries(conversation, seen.entries) : drawWelcome(seen.welcome);
    drawScans(conversation);
    const address = new URL(location);
    conversation ? address.searchParams.set("c", conversation) : address.searchParams.delete("c");
    if (address.href !== location.href) history.replaceState(null, "", address);
  }
  const isNew = (seen.writing?.id ?? "") !== shown.writing;
  shown.settled = (isNew ? 0 : shown.settled) + (seen.writing?.blocks.length ?? 0);
  shown.thoughts = (isNew ? 0 : shown.thoughts) + (seen.writing?.thoughts.length ?? 0);
  shown.writing = seen.writing?.id ?? "";
  if (asking?.answer && asking.answer !== shown.writing) asking = null;
  if (seen.writing || !asking) drawWriting(seen.writing, isNew);
  markBusy();
  if (!seen.parts) return;
  Object.assign(parts, seen.parts);
  drawParts();
  if (loaded !== null && seen.loaded !== loaded) signal("loaded");
  loaded = seen.loaded;
  followDefaults(seen.defaults);
}

// A control that holds the old default takes the new one. What the user has chosen stays.
function followDefaults(latest) {
  const differs = (name) => latest[name] !== defaults[name];
  if (!defaults || !preferences) defaults = latest;
  if (!options.generation.some(differs)) return;
  withFields(({ generation }) => {
    for (const name of options.generation.filter(differs))
      if (generation[name] === defaults[name]) generation[name] = preferences[name] = latest[name];
    defaults = latest;
  });
}

// Only what departs from the defaults is sent, so that the rest follows them even before this tab has heard of a change.
function ownSettings(generation) {
  const own = Object.entries(generation).filter(([name, value]) => value !== defaults?.[name]);
  return preferences && Object.fromEntries(own);
}

const isBusy = () => Boolean(asking || shown.writing);
const markBusy = () => document.body.classList.toggle("busy", isBusy());

// If the question is refused, `draft` goes back into the fields, and `undo` is the action that takes it out again.
async function ask(kind, fields, draft, undo) {
  const mine = (asking = { draft, undo, edit: kind === "send" ? editing : null });
  const begunIn = shown;
  if (mine.edit) setEditing(null);
  showProblem("");
  markBusy();
  following = true;
  if (draft.files?.length) drawWriting({ below: options.decoding, tail: "", blocks: [], thoughts: [] }, true);
  try {
    const begun = await request(kind, { start: draft.start, end: draft.end, ...fields });
    if (mine.edit) giveBack(mine.edit.aside);
    if (mine.stopped) request("stop", begun).catch(() => {});
    if (shown === begunIn) [mine.answer, shown.conversation] = [begun.answer, begun.conversation];
    else leave(begun.conversation);
  } catch (error) {
    if (asking === mine) asking = null;
    if (mine.edit && shown === begunIn) setEditing(mine.edit);
    else if (mine.edit) giveBack(mine.edit.aside);
    drawWriting(null);
    giveBack(draft);
    showProblem(error.message);
    markBusy();
  }
  look();
}

// The model refused this tab's question, so the conversation goes back to what it was, and the question to the box.
async function takeBack(refusal) {
  const { answer, draft, undo, edit } = asking;
  asking = null;
  try {
    const returned = await request(undo, { target: answer });
    if (edit) await beginEdit(edit.id, returned, edit.original);
    else giveBack(draft.isRetry ? draft : returned);
    showProblem(refusal);
  } catch {
    // It stays in the conversation, with its error and a Retry button.
  }
  look();
}

// Takes the time range, which holds for one question, and gives the settings that go with a question.
function takeRange(fields) {
  const range = { start: fields.start, end: fields.end };
  [fields.start, fields.end] = ["", ""];
  return [range, ownSettings(fields.generation)];
}

function send() {
  withFields((fields) => {
    const { text, files } = fields.box;
    if (isBusy() || (!text?.trim() && !files.length)) return;
    const [range, generation] = takeRange(fields);
    fields.box = { text: "", files: [] };
    $(gradio.files).value = ""; // else choosing the same file again would do nothing
    const named = files.map(forServer);
    ask("send", { text: text ?? "", files: named, generation, target: editing?.id }, { text, files, ...range }, "undo");
  });
}

function example(number) {
  withFields(({ generation }) => {
    if (!isBusy()) ask("example", { target: String(number), generation: ownSettings(generation) }, {}, "undo");
  });
}

function retry(target) {
  withFields((fields) => {
    if (isBusy()) return;
    const [range, generation] = takeRange(fields);
    ask(
      "retry",
      { target, generation },
      { ...range, isRetry: true },
      (range.start + range.end).trim() ? "undo" : "drop",
    );
  });
}

function stop() {
  if (asking && !asking.answer) asking.stopped = true;
  else act("stop");
}

function leave(conversation) {
  if (conversation) navigator.sendBeacon(`${options.root}/page/act`, JSON.stringify({ kind: "leave", conversation }));
}

function open(conversation) {
  if (conversation && conversation === shown.conversation) return;
  $("#transcript .private")?.remove();
  leave(shown.conversation);
  [shown, asking] = [{ ...blank(conversation), title: null }, null];
  withFields((fields) => {
    if (editing) endEdit(fields);
    [fields.start, fields.end] = ["", ""];
  });
  showProblem("");
  drawWriting(null);
  look();
}

async function intoTheBox(kind, target) {
  const draft = await act(kind, { target });
  if (!draft) return;
  if (kind === "edit") await beginEdit(target, draft);
  else await withFields((fields) => editing && endEdit(fields)).then(() => giveBack(draft));
  $(gradio.text).focus();
}

const BUTTONS = {
  select: open,
  retry,
  edit: (target) => intoTheBox("edit", target),
  undo: (target) => intoTheBox("undo", target),
  show: (target) => act("show", { target }),
};
document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-event]");
  if (button) BUTTONS[button.dataset.event](button.dataset.value);
});

// Changes are saved one after another, so that the last one stands.
let saving = Promise.resolve();

function prefer(name, value) {
  if (!preferences || preferences[name] === value) return;
  preferences[name] = value;
  saving = saving
    .then(() => preferences[name] === value && request("prefer", { target: name, generation: { [name]: value } }))
    .catch((error) => showProblem(error.message));
}

// What chat.py, saved.py and panel.py wire to Gradio's controls.
window.shardchat = {
  changeFields,
  send,
  example,
  stop,
  open,
  prefer,
  noteFiles(box) {
    attached = box?.files ?? [];
    drawFaces();
  },
  cancelEdit: () => void withFields((fields) => editing && endEdit(fields)),
  generationFilled(...values) {
    preferences = Object.fromEntries(options.generation.map((name, number) => [name, values[number]]));
  },
  attachRecording(file) {
    if (!file?.path) return gradio.unchanged;
    const clip = { ...file, orig_name: `webcam${file.path.match(/\.\w+$/)?.[0] ?? ""}` };
    withFields((fields) => (fields.box = joined(fields.box, { files: [clip] })));
    return null;
  },
  async rename(text) {
    if (await act("rename", { text })) [shown.title, shown.updated] = [null, 0];
    look();
  },
  async remove() {
    if (confirm(options.words.delete) && (await act("delete"))) open("");
  },
  async exportAs(target) {
    const file = await act("export", { target });
    if (file) save(file.name, file.text);
  },
};

document.addEventListener("visibilitychange", () => look());
addEventListener("focus", () => look());
addEventListener("pagehide", () => leave(shown.conversation));
(function begin() {
  if (!place("transcript") || !place("live")) return setTimeout(begin, 20);
  setUpLive();
  look();
})();
