// The bar over a scan's lists: a lane for each camera, all on one clock, with stripes where nothing was recorded.
import { make, parse } from "./dom.js";
import { markup, words } from "./options.js";
import { formatTime, indexAt, timeOfDay } from "./times.js";

const NUDGE = 0.001; // seconds, by which a moment between two files belongs to the later one
const AIM = 1 / 150; // of a lane's length, by which a click may miss a recording

export class Lanes {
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
    const least = axis.length / 400; // so that a short match in a long night can be seen
    const kinds = [
      { name: "recorded", segments: files, top: 0 },
      { name: "still", segments: windows, top: 2.4 },
      { name: "change", segments: windows.filter((one) => !one.still && one.picture), top: 1 },
      { name: "match", segments: matches, top: 0 },
    ];
    for (const { name, segments, top } of kinds) {
      const paths = new Map(axis.cameras.map((camera) => [camera, []]));
      for (const { start, end } of segments) {
        const width = Math.max(end - start, name === "match" || axis.gaps.length ? least : 0);
        paths.get(this.fileAt(start)?.camera)?.push(`M${this.placeOf(start)} ${top}h${width}V3h${-width}z`);
      }
      for (const [camera, lane] of this.lanes) {
        lane.querySelector("svg").setAttribute("viewBox", `0 0 ${axis.length || 1} 3`);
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
      : make("span", {}, label(length / 2));
    this.scale.replaceChildren(make("span", {}, label(0)), middle, make("span", {}, label(length)));
  }

  makeLane(/** @type {string} */ camera) {
    const lane = parse(markup.lane);
    Object.assign(lane.querySelector("small"), { textContent: camera, hidden: !camera });
    const bars = lane.querySelector(".bars");
    const placeAt = ({ clientX }) => {
      const { left, width } = bars.getBoundingClientRect();
      return (this.found.axis.length * (clientX - left)) / width;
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
    if (!distance(file)) this.onClick.time(file.start + place - file.place);
    else if (distance(file) < AIM * this.found.axis.length) this.onClick.time(file.start);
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
      head.style.left = `${Math.min(100, (100 * this.placeOf(time)) / this.found.axis.length)}%`;
    }
  }
}
