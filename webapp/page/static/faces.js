// Gives each file in the box a face, which opens the viewer, and corrects times of day.
let faces = { key: "", list: [] }; // what the server says of the files that were last in the box
const knownFaces = new Map(); // by path, so that a file keeps its picture while the server is asked again

// The time of day so many seconds after a file's `clock`, or "" if that is not known.
function timeOfDay(start, seconds) {
  if (!start) return "";
  const moment = Date.parse(`2000-01-01T${start.split("T").at(-1)}Z`) + Math.round(1000 * seconds);
  return new Date(moment).toISOString().slice(11, 19);
}

// Runs whenever the page changes, so it must change nothing that is right already.
function drawFaces() {
  const files = attached.map(forServer);
  const key = JSON.stringify(files);
  if (key !== faces.key) lookAtFaces(key, files, attached);
  document.querySelectorAll(gradio.attachments).forEach((holder, number) => {
    const file = attached[number];
    if (!file) return;
    const face = faces.list[number] ?? knownFaces.get(file.path) ?? {};
    const state = JSON.stringify([files[number], face, number, files.length]);
    const old = holder.querySelector(".face");
    if (old?.state === state) return;
    const made = Object.assign(faceOf(file, face, number), { state });
    const focused = [...(old?.querySelectorAll("button") ?? [])].indexOf(document.activeElement);
    old ? old.replaceWith(made) : holder.prepend(made);
    made.querySelectorAll("button")[focused]?.focus();
  });
}
new MutationObserver(drawFaces).observe(document.body, { childList: true, subtree: true });

async function lookAtFaces(key, files, inTheBox) {
  const mine = (faces = { key, list: [] });
  if (!files.length) return knownFaces.clear();
  mine.list = await post("faces", { files }).catch((error) => files.map(() => ({ problem: error.message })));
  mine.list.forEach((face, number) => knownFaces.set(inTheBox[number].path, face));
  drawFaces();
}

function faceOf(file, face, number) {
  const { words } = options;
  const name = file.orig_name;
  const standIn = face.problem ? words.unusable : face.kind === "subtitles" ? words.subtitles : words.reading;
  const picture = face.picture ? make("img", { src: face.picture, alt: "" }) : standIn;
  const opener = make(
    "button",
    { className: "open", title: face.problem ?? name, ariaLabel: phrase("openFace", { name }) },
    make("span", { className: "picture" }, picture),
    make("span", { className: "badge order" }, attached.length > 1 ? String(number + 1) : ""),
    make("span", { className: "badge length" }, face.duration ? `▶ ${clock(face.duration)}` : (face.size ?? "")),
    make("span", { className: "name", dir: "auto" }, name),
  );
  opener.onclick = () => (face.picture ? viewFileInBox(number) : showProblem(face.problem));
  const mover = (step, sign, label) =>
    make(
      "button",
      { disabled: !attached[number + step], ariaLabel: phrase(label, { name }), onclick: () => moveFile(number, step) },
      sign,
    );
  const { start, end } = file.span ?? {};
  const part = file.span && `${clock(start ?? 0)} – ${clock(end ?? face.duration ?? 0)}`;
  const detail = make("small", {}, part ?? "");
  if (face.duration) {
    const onclick = () => openClockDialog(face.starts, face.clock, (typed) => setClockInBox(number, typed));
    const title = face.starts || words.noClock;
    detail.append(make("button", { className: "starts", title, onclick }, face.clock.slice(-8) || words.setClock));
  }
  const below = make("div", { className: "below" }, mover(-1, "‹", "moveEarlier"), detail, mover(1, "›", "moveLater"));
  return make("div", { className: face.problem ? "face unusable" : "face" }, opener, below);
}

async function moveFile(number, step) {
  await withFields((fields) => {
    const files = [...fields.box.files];
    files.splice(number + step, 0, ...files.splice(number, 1));
    fields.box = { ...fields.box, files };
  });
  drawFaces();
  const buttons = document.querySelectorAll(".face")[number + step]?.querySelectorAll(".below > button:enabled");
  [...(buttons ?? [])].at(step > 0 ? -1 : 0)?.focus();
}

// The viewer counts in one file's seconds, while From and To run across all the videos in the box.
// A time that is not within the footage may be a time of day, and is passed on as it is.
function secondsWithin(text, length) {
  const seconds = /^[\d:.]+$/.test(text) ? text.split(":").reduce((sum, part) => 60 * sum + Number(part), 0) : NaN;
  return seconds <= length + 1 ? seconds : NaN;
}

const typedTime = (seconds) => asTyped(String(Number(seconds.toFixed(3))));
const lengthOf = (list) => list.reduce((sum, face) => sum + (face.duration ?? 0), 0);

function rangeInFile(range, list, number) {
  const { offset, duration } = list[number] ?? {};
  if (!duration || duration === lengthOf(list)) return range;
  const within = (text) => {
    const seconds = secondsWithin(text, lengthOf(list)) - offset;
    return Number.isNaN(seconds) ? text : seconds > 0 && seconds < duration - 0.001 ? typedTime(seconds) : "";
  };
  return { start: within(range.start), end: within(range.end) };
}

// An end that is left empty is the file's own, unless one has been marked in a video before it or after it.
function rangeInBox(range, marked, list, number) {
  const { offset, duration } = list[number] ?? {};
  if (!duration || duration === lengthOf(list)) return range;
  const [start, end] = [range.start, range.end].map((text) => secondsWithin(text, duration));
  if ((range.start && Number.isNaN(start)) || (range.end && Number.isNaN(end))) return range;
  const [before, after] = [marked.start, marked.end].map((text) => secondsWithin(text, lengthOf(list)));
  if (!range.start && !range.end) return { start: typedTime(offset), end: typedTime(offset + duration) };
  return {
    start: !range.start && before < offset ? marked.start : typedTime(offset + (start || 0)),
    end: !range.end && after > offset + duration ? marked.end : typedTime(offset + (end || duration)),
  };
}

// `apply` takes the typed time, and throws if the server refuses it.
function openClockDialog(said, value, apply) {
  const [dialog, form] = [$("#clock-dialog"), $("#clock-dialog form")];
  form.querySelector(".chosen").textContent = said || options.words.noClock;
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

async function setClockInBox(number, clock) {
  const changed = (files) => files.map((file, at) => (at === number ? { ...file, clock } : file));
  await post("faces", { files: changed(attached).map(forServer) });
  await withFields((fields) => (fields.box = { ...fields.box, files: changed(fields.box.files) }));
  drawFaces();
}

// Of a video that has been sent, or of a scan.
document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-correct]");
  if (!button) return;
  openClockDialog(button.previousSibling?.textContent.trim(), button.dataset.clock, async (clock) => {
    await request("clock", { target: button.dataset.correct, clock });
    following = false;
    scanViews.get(button.dataset.correct)?.look();
    look();
  });
});
