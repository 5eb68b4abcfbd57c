// Shows what each scan has found. It asks the server only for what it lacks, and adds only that to the page.
const SCAN_MS = 1000;
const scanViews = new Map(); // by the scan's id. A view outlasts the redrawing of the message that holds it

function clock(seconds) {
  const [whole, two] = [Math.floor(seconds), (number) => String(number).padStart(2, "0")];
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}

// Of stretches in order, the index of the first that ends after `time`.
function indexAt(stretches, time) {
  let [low, high] = [0, stretches.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    stretches[middle].end > time ? (high = middle) : (low = middle + 1);
  }
  return low;
}

function drawScans(conversation) {
  const sections = new Map([...document.querySelectorAll("[data-scan]")].map((one) => [one.dataset.scan, one]));
  for (const [id, view] of scanViews) {
    if (sections.has(id)) continue;
    view.close();
    scanViews.delete(id);
  }
  for (const [id, section] of sections) {
    if (!scanViews.has(id)) scanViews.set(id, new ScanView(conversation, id));
    scanViews.get(id).showIn(section);
  }
}

// Plays a timeline's files as one recording.
class Player {
  files = [];

  constructor(folder, onTime) {
    this.folder = folder;
    this.video = make("video", { controls: true, playsInline: true });
    this.caption = make("figcaption");
    const unplayable = make("p", { className: "unplayable" }, options.words.unplayable);
    const tools = make("p", { className: "closer", innerHTML: options.words.playerTools });
    this.element = make("figure", { className: "player", hidden: true }, this.video, this.caption, tools, unplayable);
    this.video.ontimeupdate = () => onTime(this.file.start + this.video.currentTime - (this.video.origin ?? 0));
    this.video.onended = () => this.file.end < this.files.at(-1).end && this.playFrom(this.file.end, false);
  }

  playFrom(time, reveal = true) {
    const file = this.files[indexAt(this.files, time + 0.001)] ?? this.files.at(-1);
    if (!file) return;
    if (file.id !== this.file?.id || this.video.error) this.video.src = `${this.folder}/${file.id}`;
    this.file = file;
    this.caption.textContent = this.video.ariaLabel = file.file;
    this.element.hidden = false;
    play(this.video, Math.max(0, time - file.start), reveal);
  }
}

class ScanView {
  had = { revision: "", windows: 0, versions: {} };
  found = { duration: 0, files: [], windows: [], matches: [], transcript: [] };
  looks = 0;

  constructor(conversation, scan) {
    this.where = { conversation, scan };
  }

  showIn(section) {
    if (section === this.section) return;
    this.section = section;
    if (!this.element) this.build();
    section.querySelector(".found").replaceWith(this.element);
    for (const list of Object.values(this.lists)) list.scrollTop = list.lastTop ?? 0;
    this.look();
  }

  build() {
    this.player = new Player(this.section.dataset.folder, (time) => this.drawPlayhead(time));
    [this.progress, this.notes] = [make("div"), make("div")];
    this.summary = make("div", { className: "answer", dir: "auto" });
    this.overview = make("div", { className: "overview", onclick: (click) => this.clickOverview(click) });
    this.overview.innerHTML = `<svg preserveAspectRatio="none" aria-hidden="true">
      <path class="still"/><path class="change"/><path class="match"/></svg><i hidden></i>`;
    this.scale = make("p", { className: "scale" });
    this.starts = make("p", { className: "starts" });
    this.absent = make("p", { hidden: true }, options.words.noMatch);
    [this.lists, this.tabs] = [{}, {}];
    for (const name of ["matches", "timeline", "transcript"]) {
      const list = (this.lists[name] = make("ol", { className: `stretches ${name}` }));
      list.onscroll = () => (list.lastTop = list.scrollTop);
      this.tabs[name] = make("button", { onclick: () => this.drawTabs((this.chosen = name)) });
    }
    const tabs = make("div", { className: "views" }, ...Object.values(this.tabs));
    const above = [this.progress, this.summary, this.absent, this.player.element, this.overview, this.scale, tabs];
    this.element = make("div", { className: "found" }, ...above, ...Object.values(this.lists), this.starts, this.notes);
    this.element.onclick = ({ target }) => this.clickRow(target.closest("li > button"));
    this.drawTabs();
  }

  close() {
    this.looks++;
    clearTimeout(this.timer);
    this.player.video.pause();
  }

  async look() {
    clearTimeout(this.timer);
    const mine = ++this.looks;
    const isWanted = !document.hidden || !this.had.revision;
    const seen = isWanted && (await post("scan", { ...this.where, ...this.had }).catch(() => null));
    if (mine !== this.looks) return;
    if (seen) this.draw(seen);
    const isRunning = this.section.dataset.state === "running";
    if (seen && isRunning && !seen.running) look();
    if (!seen || seen.running || isRunning) this.timer = setTimeout(() => this.look(), SCAN_MS);
  }

  draw(seen) {
    const { found, lists } = this;
    const isAfresh = seen.revision !== this.had.revision;
    const scrolled = Object.values(lists).map((list) => [list, list.scrollTop]);
    const known = isAfresh ? 0 : this.had.windows;
    this.had = { revision: seen.revision, windows: known + seen.windows.length, versions: seen.versions };
    for (const name of ["duration", "files", "matches", "transcript"]) found[name] = seen[name] ?? found[name];
    this.player.files = found.files;
    for (const name of ["progress", "summary", "notes"]) fill(this[name], seen[name]);
    this.drawStart(seen.starts);
    if (isAfresh) [found.windows, lists.timeline.textContent] = [[], ""];
    if (seen.files) lists.matches.replaceChildren(); // their times of day may have changed
    for (const one of seen.windows) {
      const at = indexAt(found.windows, one.start);
      one.row = this.row(one, one.text || options.words[one.still ? "still" : "change"], one.picture);
      lists.timeline.insertBefore(one.row, found.windows[at]?.row ?? null);
      found.windows.splice(at, 0, one);
    }
    if (seen.transcript || seen.files)
      lists.transcript.replaceChildren(...found.transcript.map((cue) => this.row(cue, cue.text)));
    if (isAfresh || seen.windows.length || seen.matches || seen.files) {
      this.drawMatches();
      this.drawOverview();
    }
    this.absent.hidden = !(this.finds && this.section.dataset.state === "finished" && !found.matches.length);
    this.drawTabs();
    if (isAfresh) for (const [list, top] of scrolled) list.scrollTop = top;
  }

  get finds() {
    return "find" in this.section.dataset;
  }

  // `nudge` says which file a moment between two belongs to.
  timeOfDay(time, nudge) {
    const file = this.found.files[indexAt(this.found.files, time + nudge)] ?? this.found.files.at(-1);
    return file ? timeOfDay(file.clock, time - file.start) : "";
  }

  drawStart(said) {
    const label = said ? options.words.correct : options.words.setClock;
    const button = make("button", { hidden: this.section.dataset.state === "running" }, label);
    const clock = this.found.files[0]?.clock.replace("T", " ") ?? "";
    Object.assign(button.dataset, { correct: this.where.scan, clock });
    fill(this.starts, said === undefined ? "" : make("div", {}, `${said} `, button).innerHTML);
  }

  row(stretch, text, picture) {
    const { files } = this.found;
    const time = `${clock(stretch.start)} – ${clock(stretch.end)}`;
    const file = files.length > 1 && files[indexAt(files, stretch.start + 0.001)];
    const clocks = [this.timeOfDay(stretch.start, 0.001), this.timeOfDay(stretch.end, -0.001)];
    const ofDay = clocks[0] ? ` · ${clocks.join(" – ")}` : "";
    const heading = make("small", {}, make("b", {}, time + ofDay), file ? ` ${file.file}` : "");
    const playing = make("button", { className: "play", title: phrase("playFrom", { time: clock(stretch.start) }) });
    const src = `${this.section.dataset.folder}/${picture}`;
    if (picture) playing.append(make("img", { loading: "lazy", alt: "", src }));
    playing.append(make("span", {}, heading, make("span", { dir: "auto" }, text)));
    const asking = make("button", { className: "ask", ariaLabel: phrase("askAbout", { time }) }, options.words.ask);
    return make("li", { stretch, className: stretch.still ? "still" : "" }, playing, asking);
  }

  // A match has the thumbnail of the window in its middle. Rows that have not changed keep their elements.
  drawMatches() {
    const { matches, windows } = this.found;
    const list = this.lists.matches;
    matches.forEach((match, number) => {
      const picture = windows[indexAt(windows, (match.start + match.end) / 2)]?.picture;
      const [old, key] = [list.children[number], JSON.stringify([match, picture])];
      if (old?.key === key) return;
      const row = this.row(match, `${options.words.match} · ${Math.round(100 * match.score)}%`, picture);
      row.key = key;
      old ? old.replaceWith(row) : list.append(row);
    });
    while (list.children.length > matches.length) list.lastChild.remove();
    for (const { row, start, end } of windows)
      row.classList.toggle("match", matches[indexAt(matches, start)]?.start < end);
  }

  drawOverview() {
    const { duration, windows, matches } = this.found;
    const least = duration / 400; // so that a short match in a long night can be seen
    const bars = (stretches, top, width = 0) =>
      stretches.map(({ start, end }) => `M${start} ${top}H${Math.max(end, start + width)}V3H${start}z`).join("");
    const [still, change, match] = this.overview.querySelectorAll("path");
    this.overview.firstChild.setAttribute("viewBox", `0 0 ${duration || 1} 3`);
    still.setAttribute("d", bars(windows, 2.4));
    change.setAttribute("d", bars(windows.filter((one) => !one.still), 1));
    match.setAttribute("d", bars(matches, 0, least));
    const label = (time) => [clock(time), this.timeOfDay(time, 0)].filter(Boolean).join(" · ");
    this.scale.replaceChildren(...[0, duration / 2, duration].map((time) => make("span", {}, label(time))));
  }

  drawPlayhead(time) {
    const head = this.overview.lastChild;
    head.hidden = false;
    head.style.left = `${Math.min(100, (100 * time) / this.found.duration)}%`;
  }

  drawTabs() {
    const filled = Object.keys(this.lists).filter((name) => this.lists[name].firstChild);
    const open = filled.includes(this.chosen) ? this.chosen : filled[0];
    for (const [name, tab] of Object.entries(this.tabs)) {
      const label = `${options.words[name]} ${this.lists[name].childElementCount}`;
      if (tab.textContent !== label) tab.textContent = label;
      Object.assign(tab, { hidden: !filled.includes(name), ariaPressed: String(name === open) });
      this.lists[name].hidden = name !== open;
    }
    this.overview.hidden = this.scale.hidden = !this.found.duration;
  }

  clickRow(button) {
    if (!button) return;
    const { stretch } = button.parentElement;
    following = false;
    if (button.matches(".ask")) return askAbout(this.where.scan, stretch);
    this.chosen ??= Object.keys(this.lists).find((name) => !this.lists[name].hidden);
    this.element.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.ariaCurrent = "true";
    this.player.playFrom(stretch.start);
  }

  clickOverview({ clientX }) {
    const { left, width } = this.overview.getBoundingClientRect();
    const time = (this.found.duration * (clientX - left)) / width;
    const list = Object.values(this.lists).find((one) => !one.hidden);
    const row = list && [...list.children].find(({ stretch }) => stretch.end > time);
    if (row) list.scrollTop = row.offsetTop;
    following = false;
    this.player.playFrom(time);
  }
}
