// What is typed: the box, the time range and the title. Gradio holds their values, and lends them to `withFields`.
const EMPTY = { text: "", files: [] };
const waitingForFields = [];
let attached = []; // the box's files, for the moment when there is no time to ask Gradio

// Raises the event that widgets.py made under this name, once Gradio has put it on the page.
function signal(name) {
  if (window.shardchatSignals?.[name]) shardchatSignals[name]();
  else setTimeout(() => signal(name), 50);
}

// Has `change` read or alter the fields in one step, so that nothing typed meanwhile is written over.
function withFields(change) {
  return new Promise((resolve) => {
    waitingForFields.push((fields) => resolve(change(fields)));
    signal("fields");
  });
}

function changeFields(box, start, end, title, ...generation) {
  const before = { box: box ?? EMPTY, start: start ?? "", end: end ?? "", title };
  const typed = Object.fromEntries(options.generation.map((name, number) => [name, generation[number]]));
  const fields = { ...before, generation: { ...typed } };
  for (const change of waitingForFields.splice(0)) change(fields);
  attached = fields.box.files;
  const changes = (old, now) => Object.keys(old).map((name) => (now[name] === old[name] ? gradio.unchanged : now[name]));
  return [...changes(before, fields), ...changes(typed, fields.generation)];
}

// A file of the box as the server takes it. One under --media-dir has a URL in place of a path.
function forServer({ path, orig_name: name, span, crop, time, page, clock }) {
  return { [path.startsWith("file:") ? "url" : "path"]: path, name, span, crop, time, page, clock };
}

function joined(...drafts) {
  const texts = drafts.map((draft) => draft.text).filter((text) => text?.trim());
  return { text: texts.join("\n\n"), files: drafts.flatMap((draft) => draft.files ?? []) };
}

// Puts a draft back in front of whatever has been typed since.
function giveBack(draft) {
  return withFields((fields) => {
    if (draft.text || draft.files?.length) fields.box = joined(draft, fields.box);
    if (!fields.start && !fields.end) [fields.start, fields.end] = [draft.start ?? "", draft.end ?? ""];
  });
}

// While a message is being edited: its id, its text and files as they were, and the draft that was in the box.
let editing = null;

function setEditing(state) {
  editing = state;
  document.body.classList.toggle("editing", Boolean(state));
  const aside = state?.aside.text || state?.aside.files.map((file) => file.orig_name).join(", ");
  const note = [options.words.editing, ...(aside ? [`${options.words.setAside} ${aside.slice(0, 200)}`] : [])];
  drawPart("editing-note", state ? note.map((line) => paragraph(line).outerHTML).join("") : "");
}

function beginEdit(id, draft, original = draft) {
  return withFields((fields) => {
    if (editing) endEdit(fields);
    setEditing({ id, original, aside: { ...joined(fields.box), start: fields.start, end: fields.end } });
    Object.assign(fields, { box: joined(draft), start: draft.start, end: draft.end });
  });
}

// The draft comes back. What was changed in the message stays too, since it was typed.
function endEdit(fields) {
  const { original, aside } = editing;
  const added = fields.box.files.filter((file) => !original.files.some(({ path }) => path === file.path));
  const changes = { text: fields.box.text === original.text ? "" : fields.box.text, files: added };
  Object.assign(fields, { box: joined(aside, changes), start: aside.start, end: aside.end });
  setEditing(null);
}

// The draft also outlasts a reload of the tab, which Gradio may begin by itself after losing the server.
// It comes back only for the person who typed it, or for anyone if it was typed on an open server.
function keepDraft(tag) {
  try {
    const storage = sessionStorage; // a frame on another site may have none
    const { tag: typist, ...draft } = JSON.parse(storage.shardchatDraft ?? "{}");
    storage.removeItem("shardchatDraft");
    if (!typist || typist === tag) giveBack(draft);
    addEventListener("pagehide", () => {
      const fields = { box: { text: $(gradio.text)?.value, files: attached } };
      if (editing) endEdit(fields);
      if (!hasSignedOut) storage.shardchatDraft = JSON.stringify({ ...fields.box, tag });
    });
  } catch {
    // Then the draft lasts only as long as the page.
  }
}
