// The bar over a scan's lists: a lane for each camera, all on one clock, with stripes where nothing was recorded.
import { make, parse } from "./dom.js";
import { markup, words } from "./options.js";
import { formatTime, indexAt, timeOfDay } from "./times.js";

const NUDGE = 0.001; // seconds, by which a moment between two files belongs to the later one
const LEAST = 1 / 400; // of a lane's length, so that a short match in a long night can be seen
const AIM = 1 / 150; // of a lane's length, by which a click may miss a recording
const WIDEST_GAP = 0.12; // of the time that was recorded

/** Shortens the long times in which no camera recorded, or else three days of them would leave the rest no room. */
class Ruler {
  /** Each stretch that is drawn evenly, in order: its places, and `at`, where it begins in the drawing. */
  stretches = [];

  /** @param {Findings["files"]} files */
  constructor(files) {
    const recorded = [];
    for (const { place, start, end } of files.toSorted((one, other) => one.place - other.place)) {
      const last = recorded.at(-1);
      if (last && place <= last.end) last.end = Math.max(last.end, place + end - start);
      else recorded.push({ start: place, end: place + end - start });
    }
    const widest = WIDEST_GAP * recorded.reduce((sum, { start, end }) => sum + end - start, 0);
    this.width = 0;
    for (const { start, end } of recorded) {
      const reached = this.stretches.at(-1)?.end ?? 0;
      if (start > reached) this.add(reached, start, Math.min(start - reached, widest));
      this.add(start, end, end - start);
    }
  }

  add(/** @type {number} */ start, /** @type {number} */ end, /** @type {number} */ width) {
    this.stretches.push({ start, end, at: this.width, scale: width / (end - start) });
    this.width += width;
  }

  /** Where a place is drawn, from 0 to 1. */
  shareOf(/** @type {number} */ place) {
    const stretch = this.stretches[indexAt(this.stretches, place)];
    return stretch ? (stretch.at + (place - stretch.start) * stretch.scale) / this.width : 1;
  }

  placeAt(/** @type {number} */ share) {
    const drawn = Math.max(0, share) * this.width;
    const { start, at, scale } = this.stretches.findLast((one) => one.at <= drawn);
    return start + (drawn - at) / scale;
  }
}

export class Lanes {
  ruler = new Ruler([]);
  /** @type {Map<string, any>} */
  lanes = new Map();

  /**
   * @param {any} element @param {any} scale @param {Findings} found
   * @param {{time: (time: number) => void, gap: (gap: any) => void}} onClick
   */
  constructor(element, scale, found, onClick) {
    this.element = element;
    this.scale = scale;
    this.found = found;
    this.onClick = onClick;
  }

  /** The file that holds a time on the timeline. */
  fileAt(/** @type {number} */ time) {
    return this.found.files[indexAt(this.found.files, time + NUDGE)] ?? this.found.files.at(-1);
  }

  /** Where that time lies on the shared clock. */
  placeOf(/** @type {number} */ time) {
    const file = this.fileAt(time);
    return file ? file.place + time - file.start : time;
  }

  /** The time of day at a place. It counts from the nearest file, since the clocks may have changed in the night. */
  timeOfDay(/** @type {number} */ place, withDate = false) {
    const { axis, files } = this.found;
    const known = files.filter((file) => file.clock.includes("T") && file.clock_source !== "metadata");
    const distance = (file) => Math.abs(file.place - place);
    const start = { clock: axis.clock, place: 0 };
    const nearest = known.reduce((best, file) => (distance(file) < distance(best) ? file : best), start);
    return timeOfDay(nearest.clock, place - nearest.place, withDate);
  }

  draw() {
    const { axis, files, windows, matches } = this.found;
    if (String([...this.lanes.keys()]) !== String(axis.cameras) || this.lanes.size !== axis.cameras.length) {
      this.lanes = new Map(axis.cameras.map((camera) => [camera, this.makeLane(camera)]));
      this.element.replaceChildren(...this.lanes.values());
    }
    this.ruler = new Ruler(files);
    const kinds = [
      { name: "recorded", segments: files, top: 0 },
      { name: "still", segments: windows, top: 2.4 },
      { name: "change", segments: windows.filter((one) => !one.still && one.picture), top: 1 },
      { name: "match", segments: matches, top: 0 },
    ];
    for (const { name, segments, top } of kinds) {
      const paths = new Map(axis.cameras.map((camera) => [camera, []]));
      for (const { start, end } of segments) {
        const left = this.ruler.shareOf(this.placeOf(start));
        const width = Math.max((end - start) / this.ruler.width, name === "match" || axis.gaps.length ? LEAST : 0);
        paths.get(this.fileAt(start)?.camera)?.push(`M${left} ${top}h${width}V3h${-width}z`);
      }
      for (const [camera, lane] of this.lanes) {
        lane.querySelector(`.${name}`).setAttribute("d", paths.get(camera).join(""));
      }
    }
    this.drawScale();
  }

  drawScale() {
    const { length, hasDates, gaps } = this.found.axis;
    const label = (place) =>
      (hasDates && this.timeOfDay(place, true)) ||
      [formatTime(place), this.timeOfDay(place)].filter(Boolean).join(" · ");
    const middle = gaps.length
      ? make("span", { className: "unrecorded" }, words.gap)
      : make("span", {}, label(this.ruler.placeAt(0.5)));
    this.scale.replaceChildren(make("span", {}, label(0)), middle, make("span", {}, label(length)));
  }

  makeLane(/** @type {string} */ camera) {
    const lane = parse(markup.lane);
    Object.assign(lane.querySelector("small"), { textContent: camera, hidden: !camera });
    const bars = lane.querySelector(".bars");
    const placeAt = ({ clientX }) => {
      const { left, width } = bars.getBoundingClientRect();
      return this.ruler.placeAt((clientX - left) / width);
    };
    bars.onclick = (click) => this.click(camera, placeAt(click));
    bars.onmousemove = (move) => (bars.title = this.describe(camera, placeAt(move)));
    return lane;
  }

  /** Plays what a camera recorded at a place. Where it recorded nothing, nothing else is played instead. */
  click(/** @type {string} */ camera, /** @type {number} */ place) {
    const distance = (file) => Math.max(file.place - place, place - (file.place + file.end - file.start), 0);
    const own = this.found.files.filter((file) => file.camera === camera);
    const file = own.reduce((best, one) => (distance(one) < distance(best) ? one : best));
    const gap = this.gapAt(camera, place);
    const edge = place < file.place ? file.place : file.place + file.end - file.start;
    if (!distance(file)) this.onClick.time(file.start + place - file.place);
    else if (Math.abs(this.ruler.shareOf(place) - this.ruler.shareOf(edge)) < AIM) this.onClick.time(file.start);
    else if (gap) this.onClick.gap(gap);
  }

  gapAt(/** @type {string} */ camera, /** @type {number} */ place) {
    return this.found.axis.gaps.find((one) => one.camera === camera && one.start < place && place < one.end);
  }

  describe(/** @type {string} */ camera, /** @type {number} */ place) {
    const gap = this.gapAt(camera, place);
    if (gap) return `${words.gap}: ${gap.when}`;
    return this.timeOfDay(place, true) || formatTime(place);
  }

  drawPlayhead(/** @type {number} */ time) {
    for (const [camera, lane] of this.lanes) {
      const head = lane.querySelector("i");
      head.hidden = camera !== this.fileAt(time).camera;
      head.style.left = `${100 * this.ruler.shareOf(this.placeOf(time))}%`;
    }
  }
}
