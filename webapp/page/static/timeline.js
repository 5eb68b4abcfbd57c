// Shows what each scan has found. It asks the server only for what it lacks, and adds only that to the page.
import { $$, fill, make, parse } from "./dom.js";
import { markup, phrase, words } from "./options.js";
import { play } from "./player.js";
import { addParts } from "./previews.js";
import { scroll } from "./scroll.js";
import { lookAgain, post } from "./server.js";
import { formatTime, timeOfDay } from "./times.js";
import { act } from "./tools.js";

const SCAN_MS = 1000;
/** By the scan's id. A view outlasts the redrawing of the message that holds it. @type {Map<string, ScanView>} */
export const scanViews = new Map();

/** The index of the first that ends after `time`. @param {Segment[]} segments In order. @param {number} time */
function indexAt(segments, time) {
  let [low, high] = [0, segments.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (segments[middle].end > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

export function drawScans(/** @type {string} */ conversation) {
  const sections = new Map($$("[data-scan]").map((one) => [one.dataset.scan, one]));
  for (const [id, view] of scanViews) {
    if (sections.has(id)) continue;
    view.close();
    scanViews.delete(id);
  }
  for (const [id, section] of sections) {
    if (!scanViews.has(id)) scanViews.set(id, new ScanView(conversation, section));
    scanViews.get(id).showIn(section);
  }
}

// Plays a timeline's files as one recording.
class Player {
  files = [];

  /** @param {any} element @param {string} folder @param {(time: number) => void} onTime */
  constructor(element, folder, onTime) {
    this.element = element;
    this.folder = folder;
    this.video = element.querySelector("video");
    this.video.ontimeupdate = () => onTime(this.file.start + this.video.currentTime - (this.video.origin ?? 0));
    this.video.onended = () => this.file.end < this.files.at(-1).end && this.playFrom(this.file.end, false);
  }

  playFrom(time, reveal = true) {
    const file = this.files[indexAt(this.files, time + 0.001)] ?? this.files.at(-1);
    if (!file) return;
    if (file.id !== this.file?.id || this.video.error) this.video.src = `${this.folder}/${file.id}`;
    this.file = file;
    this.element.querySelector("figcaption").textContent = this.video.ariaLabel = file.file;
    this.element.hidden = false;
    play(this.video, Math.max(0, time - file.start), reveal);
  }
}

class ScanView {
  had = { revision: "", windows: 0, versions: {} };
  found = { duration: 0, files: [], windows: [], matches: [], transcript: [] };
  looks = 0;
  /** @type {string} */
  chosen = null; // the list that the reader has opened

  /** @param {string} conversation @param {HTMLElement} section */
  constructor(conversation, { dataset }) {
    this.where = { conversation, scan: dataset.scan };
    this.element = parse(markup.findings);
    this.player = new Player(this.part(".player"), dataset.folder, (time) => this.drawPlayhead(time));
    this.overview = this.part(".overview");
    this.tabs = Object.fromEntries($$("[data-list]", this.element).map((tab) => [tab.dataset.list, tab]));
    this.lists = Object.fromEntries(Object.keys(this.tabs).map((name) => [name, this.part(`ol.${name}`)]));
    for (const [name, list] of Object.entries(this.lists)) {
      list.onscroll = () => (list.lastTop = list.scrollTop);
      this.tabs[name].onclick = () => {
        this.chosen = name;
        this.drawTabs();
      };
    }
    this.overview.onclick = (click) => this.clickOverview(click);
    this.element.onclick = ({ target }) => this.clickRow(target.closest("li > button"));
    this.drawTabs();
  }

  part(/** @type {string} */ selector) {
    return this.element.querySelector(selector);
  }

  showIn(section) {
    if (section === this.section) return;
    this.section = section;
    section.querySelector(".found").replaceWith(this.element);
    for (const list of Object.values(this.lists)) list.scrollTop = list.lastTop ?? 0;
    this.look();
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
    if (seen && isRunning && !seen.running) lookAgain();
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
    fill(this.part(".progress"), seen.progress);
    fill(this.part(".answer"), seen.summary);
    fill(this.part(".below"), seen.below);
    if (isAfresh) [found.windows, lists.timeline.textContent] = [[], ""];
    if (seen.files) lists.matches.replaceChildren(); // their times of day may have changed
    for (const one of seen.windows) {
      const at = indexAt(found.windows, one.start);
      one.row = this.row(one, one.text || words[one.still ? "still" : "change"], one.picture);
      lists.timeline.insertBefore(one.row, found.windows[at]?.row ?? null);
      found.windows.splice(at, 0, one);
    }
    if (seen.transcript || seen.files)
      lists.transcript.replaceChildren(...found.transcript.map((cue) => this.row(cue, cue.text)));
    if (isAfresh || seen.windows.length || seen.matches || seen.files) {
      this.drawMatches();
      this.drawOverview();
    }
    this.part(".absent").hidden = !(this.finds && this.section.dataset.state === "finished" && !found.matches.length);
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

  row(segment, text, picture) {
    const { files } = this.found;
    const time = `${formatTime(segment.start)} – ${formatTime(segment.end)}`;
    const file = files.length > 1 && files[indexAt(files, segment.start + 0.001)];
    const clocks = [this.timeOfDay(segment.start, 0.001), this.timeOfDay(segment.end, -0.001)];
    const ofDay = clocks[0] ? ` · ${clocks.join(" – ")}` : "";
    const heading = make("small", {}, make("b", {}, time + ofDay), file ? ` ${file.file}` : "");
    const playing = make("button", {
      className: "play",
      title: phrase("playFrom", { time: formatTime(segment.start) }),
    });
    const src = `${this.section.dataset.folder}/${picture}`;
    if (picture) playing.append(make("img", { loading: "lazy", alt: "", src }));
    playing.append(make("span", {}, heading, make("span", { dir: "auto" }, text)));
    const asking = make("button", { className: "ask", ariaLabel: phrase("askAbout", { time }) }, words.ask);
    return make("li", { segment, className: segment.still ? "still" : "" }, playing, asking);
  }

  // A match has the thumbnail of the window in its middle. Rows that have not changed keep their elements.
  drawMatches() {
    const { matches, windows } = this.found;
    const list = this.lists.matches;
    matches.forEach((match, number) => {
      const picture = windows[indexAt(windows, (match.start + match.end) / 2)]?.picture;
      const [old, key] = [list.children[number], JSON.stringify([match, picture])];
      if (old?.key === key) return;
      const row = this.row(match, `${words.match} · ${Math.round(100 * match.score)}%`, picture);
      Object.assign(row, { key });
      if (old) old.replaceWith(row);
      else list.append(row);
    });
    while (list.children.length > matches.length) list.lastChild.remove();
    for (const { row, start, end } of windows)
      row.classList.toggle("match", matches[indexAt(matches, start)]?.start < end);
  }

  drawOverview() {
    const { duration, windows, matches } = this.found;
    const least = duration / 400; // so that a short match in a long night can be seen
    const bars = (segments, top, width = 0) =>
      segments.map(({ start, end }) => `M${start} ${top}H${Math.max(end, start + width)}V3H${start}z`).join("");
    const [still, change, match] = this.overview.querySelectorAll("path");
    this.part("svg").setAttribute("viewBox", `0 0 ${duration || 1} 3`);
    still.setAttribute("d", bars(windows, 2.4));
    change.setAttribute(
      "d",
      bars(
        windows.filter((one) => !one.still),
        1,
      ),
    );
    match.setAttribute("d", bars(matches, 0, least));
    const label = (time) => [formatTime(time), this.timeOfDay(time, 0)].filter(Boolean).join(" · ");
    this.part(".scale").replaceChildren(...[0, duration / 2, duration].map((time) => make("span", {}, label(time))));
  }

  drawPlayhead(time) {
    const head = this.overview.lastElementChild;
    head.hidden = false;
    head.style.left = `${Math.min(100, (100 * time) / this.found.duration)}%`;
  }

  drawTabs() {
    const filled = Object.keys(this.lists).filter((name) => this.lists[name].firstChild);
    const open = filled.includes(this.chosen) ? this.chosen : filled[0];
    for (const [name, tab] of Object.entries(this.tabs)) {
      const label = `${tab.dataset.label} ${this.lists[name].childElementCount}`;
      if (tab.textContent !== label) tab.textContent = label;
      Object.assign(tab, { hidden: !filled.includes(name), ariaPressed: String(name === open) });
      this.lists[name].hidden = name !== open;
    }
    this.overview.hidden = this.part(".scale").hidden = !this.found.duration;
  }

  clickRow(button) {
    if (!button) return;
    const { segment } = button.parentElement;
    scroll.isFollowing = false;
    if (button.matches(".ask")) return void this.askAbout(segment);
    this.chosen ??= Object.keys(this.lists).find((name) => !this.lists[name].hidden);
    this.element.querySelector("[aria-current]")?.removeAttribute("aria-current");
    button.ariaCurrent = "true";
    this.player.playFrom(segment.start);
  }

  /** Puts a segment's videos into the box, each with its part of it. @param {Segment} segment */
  async askAbout({ start, end }) {
    const draft = await act("segment", { target: this.where.scan, start: start.toFixed(3), end: end.toFixed(3) });
    if (draft) await addParts(draft.files);
  }

  clickOverview({ clientX }) {
    const { left, width } = this.overview.getBoundingClientRect();
    const time = (this.found.duration * (clientX - left)) / width;
    const list = Object.values(this.lists).find((one) => !one.hidden);
    const row = list && [...list.children].find(({ segment }) => segment.end > time);
    if (row) list.scrollTop = row.offsetTop;
    scroll.isFollowing = false;
    this.player.playFrom(time);
  }
}
