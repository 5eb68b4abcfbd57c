// Shows what each scan has found. It asks the server only for what it lacks, and adds only that to the page.
import { $$, fill, make, parse } from "./dom.js";
import { Lanes } from "./lanes.js";
import { markup, phrase, words } from "./options.js";
import { addressOf, playerOf } from "./player.js";
import { addParts } from "./previews.js";
import { scroll } from "./scroll.js";
import { lookAgain, post } from "./server.js";
import { formatTime, indexAt, timeOfDay } from "./times.js";
import { act } from "./tools.js";

const SCAN_MS = 1000;
/** By the scan's id. A view outlasts the redrawing of the message that holds it. @type {Map<string, ScanView>} */
export const scanViews = new Map();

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

// Plays a timeline's files as one recording, as far as they follow on.
class ScanPlayer {
  /** @param {any} element @param {string} folder @param {Findings} found @param {(time: number) => void} onTime */
  constructor(element, folder, found, onTime) {
    this.element = element;
    this.folder = folder;
    this.found = found;
    this.video = element.querySelector("video");
    this.player = playerOf(this.video);
    this.video.ontimeupdate = () => onTime(this.file.start + this.player.time);
    this.player.onEnd = () => {
      const goesOn = this.file.end < found.files.at(-1).end && !found.axis.breaks.includes(this.file.end);
      if (goesOn) this.playFrom(this.file.end, false);
    };
  }

  playFrom(time, reveal = true) {
    const { files } = this.found;
    const file = files[indexAt(files, time + 0.001)] ?? files.at(-1);
    if (!file) return;
    if (file.start !== this.file?.start)
      this.player.open(addressOf(`${this.folder}/${file.id}`, { track: file.track }), file.end - file.start);
    this.file = file;
    this.video.ariaLabel = [file.camera, file.file].filter(Boolean).join(" · ");
    this.element.querySelector("figcaption span").textContent = this.video.ariaLabel;
    this.element.hidden = false;
    if (reveal) this.element.scrollIntoView({ block: "nearest", behavior: "smooth" });
    this.player.play(Math.max(0, time - file.start));
  }

  /** Puts the player away, so that it is not taken to show another time. */
  hide() {
    this.player.pause();
    this.element.hidden = true;
  }
}

class ScanView {
  had = { revision: "", windows: 0, versions: {} };
  /** @type {Findings} */
  found = { duration: 0, axis: null, files: [], windows: [], matches: [], transcript: [] };
  looks = 0;
  /** @type {string} */
  chosen = null; // the list that the reader has opened

  /** @param {string} conversation @param {HTMLElement} section */
  constructor(conversation, { dataset }) {
    this.where = { conversation, scan: dataset.scan };
    this.element = parse(markup.findings);
    const drawPlayhead = (time) => this.lanes.drawPlayhead(time);
    this.player = new ScanPlayer(this.part(".player"), dataset.folder, this.found, drawPlayhead);
    const onClick = { time: (time) => this.goTo(time), gap: (gap) => this.showGap(gap) };
    this.lanes = new Lanes(this.part(".overview"), this.part(".scale"), this.found, onClick);
    this.tabs = Object.fromEntries($$("[data-list]", this.element).map((tab) => [tab.dataset.list, tab]));
    this.lists = Object.fromEntries(Object.keys(this.tabs).map((name) => [name, this.part(`ol.${name}`)]));
    for (const [name, list] of Object.entries(this.lists)) {
      list.onscroll = () => (list.lastTop = list.scrollTop);
      this.tabs[name].onclick = () => {
        this.chosen = name;
        this.drawTabs();
      };
    }
    this.element.onclick = ({ target }) => this.clickRow(target.closest(".segments button"));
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
    this.player.hide();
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
    for (const name of ["duration", "axis", "files", "matches", "transcript"]) found[name] = seen[name] ?? found[name];
    fill(this.part(".progress"), seen.progress);
    fill(this.part(".answer"), seen.summary);
    fill(this.part(".below"), seen.below);
    if (isAfresh) [found.windows, lists.timeline.textContent] = [[], ""];
    if (seen.files) lists.matches.replaceChildren(); // their times of day may have changed
    for (const one of seen.windows) {
      const at = indexAt(found.windows, one.start);
      one.row = this.row(
        one,
        one.text || words[one.still ? "still" : one.picture ? "change" : "unwatched"],
        one.picture,
      );
      this.insertByTime(lists.timeline, one.row);
      found.windows.splice(at, 0, one);
    }
    if (found.axis && (isAfresh || seen.files)) this.drawGaps();
    if (seen.transcript || seen.files)
      lists.transcript.replaceChildren(...found.transcript.map((cue) => this.row(cue, cue.text)));
    if (isAfresh || seen.windows.length || seen.matches || seen.files) {
      this.drawMatches();
      if (found.files.length) this.lanes.draw();
    }
    this.part(".absent").textContent = seen.absent;
    this.part(".absent").hidden = !(this.finds && this.section.dataset.state === "finished" && !found.matches.length);
    this.drawTabs();
    if (isAfresh) for (const [list, top] of scrolled) list.scrollTop = top;
    document.dispatchEvent(new Event("shardchat:found"));
  }

  get finds() {
    return "find" in this.section.dataset;
  }

  // Windows come nearly in order, so the place is looked for from the end.
  insertByTime(list, row) {
    let following = null;
    for (let other = list.lastChild; other && other.place > row.place; other = other.previousSibling) following = other;
    list.insertBefore(row, following);
  }

  row(segment, text, picture) {
    const { files, axis } = this.found;
    const [first, last] = [this.lanes.fileAt(segment.start), this.lanes.fileAt(segment.end - 0.002)];
    const time = `${formatTime(segment.start)} – ${formatTime(segment.end)}`;
    const from = first && timeOfDay(first.clock, segment.start - first.start, axis.hasDates);
    const ofDay = from && `${from} – ${timeOfDay(last.clock, segment.end - last.start)}`;
    const when = ofDay && axis.hasDates ? ofDay : [time, ofDay].filter(Boolean).join(" · ");
    const row = Object.assign(parse(markup.row), { segment, place: this.lanes.placeOf(segment.start) });
    row.classList.toggle("still", Boolean(segment.still));
    row.querySelector("b").textContent = [when, first?.camera].filter(Boolean).join(" · ");
    if (files.length > 1) row.querySelector("small").append(first.file);
    row.querySelector(".text").textContent = text;
    if (picture) row.querySelector("img").src = `${this.section.dataset.folder}/${picture}`;
    else row.querySelector("img").remove();
    row.querySelector(".play").title = phrase("playFrom", { time: ofDay ? from : formatTime(segment.start) });
    row.querySelector(".ask").ariaLabel = phrase("askAbout", { time });
    return row;
  }

  drawGaps() {
    const list = this.lists.timeline;
    for (const old of $$(".gap", list)) old.remove();
    for (const gap of this.found.axis.gaps) {
      const when = make("small", {}, make("b", {}, [gap.when, gap.camera].filter(Boolean).join(" · ")));
      gap.row = make("li", { className: "gap", segment: gap, place: gap.start }, make("span", {}, when, words.gap));
      this.insertByTime(list, gap.row);
    }
  }

  showGap({ row }) {
    this.player.hide();
    this.chosen = "timeline";
    this.drawTabs();
    this.mark(row);
    this.lists.timeline.scrollTop = row.offsetTop;
  }

  mark(/** @type {Element} */ current) {
    scroll.isFollowing = false;
    this.element.querySelector("[aria-current]")?.removeAttribute("aria-current");
    if (current) current.ariaCurrent = "true";
  }

  // Rows that have not changed keep their elements. Earlier releases stored no match's own thumbnail.
  drawMatches() {
    const { matches, windows } = this.found;
    const list = this.lists.matches;
    const byTime = matches.toSorted((one, other) => this.lanes.placeOf(one.start) - this.lanes.placeOf(other.start));
    byTime.forEach((match, number) => {
      const picture = match.picture ?? windows[indexAt(windows, (match.start + match.end) / 2)]?.picture;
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

  drawTabs() {
    const filled = Object.keys(this.lists).filter((name) => this.lists[name].firstChild);
    const open = filled.includes(this.chosen) ? this.chosen : filled[0];
    for (const [name, tab] of Object.entries(this.tabs)) {
      const label = `${tab.dataset.label} ${this.found[name === "timeline" ? "windows" : name].length}`;
      if (tab.textContent !== label) tab.textContent = label;
      Object.assign(tab, { hidden: !filled.includes(name), ariaPressed: String(name === open) });
      this.lists[name].hidden = name !== open;
    }
    this.part(".overview").hidden = this.part(".scale").hidden = !this.found.duration;
  }

  clickRow(button) {
    if (!button) return;
    const { segment } = button.closest("li");
    scroll.isFollowing = false;
    if (button.matches(".ask")) return void this.askAbout(segment);
    this.chosen ??= Object.keys(this.lists).find((name) => !this.lists[name].hidden);
    this.mark(button);
    this.player.playFrom(segment.start);
  }

  /** Puts a segment's videos into the box, each with its part of it. @param {Segment} segment */
  async askAbout({ start, end }) {
    const draft = await act("segment", { target: this.where.scan, start: start.toFixed(3), end: end.toFixed(3) });
    if (draft) await addParts(draft.files);
  }

  /** Plays from a time on the timeline, and scrolls the open list to it. */
  goTo(/** @type {number} */ time) {
    const list = Object.values(this.lists).find((one) => !one.hidden);
    const rows = list ? $$("li:not(.gap)", list) : [];
    const holding = rows.find(({ segment }) => segment.start <= time && time < segment.end);
    const row = holding ?? rows.find(({ place }) => place > this.lanes.placeOf(time));
    if (row) list.scrollTop = row.offsetTop;
    this.mark(holding?.querySelector(".play"));
    this.player.playFrom(time);
  }
}
