"""A scan as later questions in its conversation draw on it: as text, and as a few frames."""

import bisect
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from models.index.words import WordIndex
from models.media.footage.coverage import Gap
from models.media.footage.named_times import NamedTime
from models.notes import Note
from models.tasks.scan.describer import MOST_GAPS, describe_coverage, say_gap
from models.tasks.scan.formats import span
from models.tasks.scan.timeline import Match, Timeline, Window
from models.utils.time_of_day import as_iso, later, readable, times_named
from models.utils.units import format_time
from webapp.store.conversation import File, StoredScan

SHARE = 0.3  # of the context, for all the scans of a conversation
BYTES_PER_TOKEN = 3
NEAR_SECONDS = 300  # to a time that is asked about
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, however many are taken
MOST_FRAMES, MOST_FRAMES_ON_CPU = 8, 4


@dataclass(frozen=True)
class Line:
    start: float  # these two are places on the cameras' shared clock
    end: float
    text: str
    rank: int  # the highest is kept first: a match or a gap, then change or speech, then stillness


def as_context(timeline: Timeline, asked: StoredScan, question: str, tokens: int) -> tuple[str, list[Note]]:
    """Gives the text, in about so many tokens at most, and the notes that say what it lacks."""
    notes: list[Note] = []
    if asked.state != "finished":
        notes.append(
            Note(
                "The scan is not finished, so the model was told only what it has found so far.",
                "scan_unfinished",
                "missed",
            )
        )
    unseen = _gaps_asked_about(timeline, question)
    whole = "\n".join([*map(say_gap, unseen), _opening(timeline, asked)])
    notes += map(_note_gap, unseen)
    opening = _shortened(whole, tokens if not timeline.windows else tokens * 2 // 3)
    if opening != whole:
        notes.append(
            Note(
                "The scan's summary is too long for the context, so the model was given only its beginning.",
                "summary_cut_off",
                "missed",
            )
        )
    lines, gaps = _lines(timeline, asked), _text("Only some lines of the timeline follow.")
    kept = _most_useful(lines, question, places_named(timeline, question), tokens - _tokens(opening) - _tokens(gaps))
    if len(kept) < len(lines):
        opening += "\n" + gaps
        notes.append(
            Note(
                "The scan's timeline is too long for the context, so the model was given {count:,} of its {total:,} "
                "lines, chosen for this question.",
                "timeline_cut_off",
                "missed",
                count=len(kept),
                total=len(lines),
            )
        )
    return "\n".join([opening, *(line.text for line in sorted(kept, key=lambda line: line.start))]), notes


def _tokens(text: str) -> int:
    """Estimates a line's tokens, on the high side. Most tokenizers take each digit of a time alone."""
    digits = len(re.findall(r"[\d:]", text))
    return 1 + digits + (len(text.encode(errors="replace")) - digits) // BYTES_PER_TOKEN


def _shortened(text: str, tokens: int) -> str:
    while text and (count := _tokens(text)) > tokens:
        text = text[: len(text) * max(tokens, 0) // count]
    return text


def _text(template: str, **values: object) -> str:
    """A sentence for the model to read, which is not translated."""
    return template.format(**values)


def _opening(timeline: Timeline, asked: StoredScan) -> str:
    parts = [_text("I scanned the footage, which is {length} long.", length=format_time(timeline.duration))]
    if asked.state != "finished":
        parts.append(_text("The scan is not finished."))
    if asked.options.find:
        parts.append(f"Looked for: {asked.options.find}")
        count = f"Stretches in which it is in view: {len(timeline.matches)}"
        parts.append(timeline.no_match if timeline.inconclusive else count)
    parts += filter(None, [describe_coverage(timeline)])
    if timeline.summary:
        parts.append(f"Summary: {timeline.summary}")
    return "\n".join(parts)


def _lines(timeline: Timeline, asked: StoredScan) -> list[Line]:
    def line(start: float, end: float, text: str, rank: int) -> Line:
        return Line(
            at := timeline.place(start),
            at + end - start,
            f"{span(timeline, start, end)}: {' '.join(text.split())}",
            rank,
        )

    place_of = timeline.coverage.place_of
    return [
        *(Line(place_of(gap.start), place_of(gap.end), say_gap(gap), 2) for gap in timeline.coverage.gaps),
        *(line(one.start, one.end, f"In view: {asked.options.find}", 2) for one in timeline.matches),
        *(line(one.start, one.end, one.text, 0 if one.still else 1) for one in timeline.windows if one.text),
        *(line(one.start, one.end, f'Said: "{one.text}"', 1) for one in timeline.transcript),
    ]


def places_named(timeline: Timeline, question: str) -> list[float]:
    """The places on the shared clock of the times of day that a question names, on each day of the footage."""
    return [place for moment in times_named(question) for place in timeline.coverage.places_at(moment)]


def _gaps_asked_about(timeline: Timeline, question: str) -> list[Gap]:
    places, place_of = places_named(timeline, question), timeline.coverage.place_of
    found = (
        gap for gap in timeline.coverage.gaps if any(place_of(gap.start) <= at < place_of(gap.end) for at in places)
    )
    return list(itertools.islice(found, MOST_GAPS))


def _note_gap(gap: Gap) -> Note:
    start, end = (readable(as_iso(moment), with_date=True) for moment in (gap.start, gap.end))
    return Note(
        "Nothing was recorded from {start} to {end}{camera}.",
        "gap",
        "missed",
        start=start,
        end=end,
        camera=f" ({gap.camera})" if gap.camera else "",
    )


def most_relevant(lines: list[Line], question: str, places: list[float]) -> list[int]:
    """Ranks the lines' numbers: first those at a time that is asked about, then those with the question's words.

    Equals are spread over the whole time.
    """
    if not lines:
        return []
    # With k1=0, neither a line's length nor its repeating a word counts, so lines that say the same are equal.
    scores = WordIndex((line.text for line in lines), characters=1, k1=0).scores(question)

    def usefulness(number: int) -> tuple[bool, int, int, float]:
        line = lines[number]
        is_then = any(line.start - NEAR_SECONDS <= at <= line.end + NEAR_SECONDS for at in places)
        return is_then, int(scores[number]), line.rank, number * GOLDEN_RATIO % 1

    return sorted(range(len(lines)), key=usefulness, reverse=True)


def _most_useful(lines: list[Line], question: str, places: list[float], tokens: int) -> list[Line]:
    if sum(_tokens(line.text) for line in lines) <= tokens:
        return lines
    kept = []
    for number in most_relevant(lines, question, places):
        if (cost := _tokens(lines[number].text)) <= tokens:
            kept.append(lines[number])
            tokens -= cost
    return kept


def choose_frames(timeline: Timeline, asked: StoredScan, question: str, count: int) -> list[File]:
    """Gives frames of the matches, or of the windows that bear on the question."""
    times = [time for window in timeline.windows for time in window.timestamps]
    stretches: list[Match | Window] = [*timeline.matches] or [one for one in timeline.windows if one.timestamps]
    lines = [_stretch_line(timeline, one) for one in stretches]
    best = [stretches[number] for number in most_relevant(lines, question, places_named(timeline, question))[:count]]
    return _frames(timeline, asked, [[*_middle_first(times, one.start, one.end)] for one in best], count)


def frames_at(timeline: Timeline, asked: StoredScan, named: list[NamedTime], count: int) -> list[File]:
    """Gives the first frame of each stretch that a question names, and then those that the scan took within it."""
    taken = [time for window in timeline.windows for time in window.timestamps]
    each = []
    for recording, start, end in named:
        first, last = recording.start + start, recording.start + end
        each.append([first, *(time for time in _middle_first(taken, first, last) if time >= first + 1)])
    return _frames(timeline, asked, each, count)


def _frames(timeline: Timeline, asked: StoredScan, each: list[list[float]], count: int) -> list[File]:
    """Each list of times gets one frame before any gets two."""
    in_turns = (time for turn in itertools.zip_longest(*each) for time in turn if time is not None)
    chosen = list(dict.fromkeys(in_turns))[:count]
    return [_frame(timeline, asked, time) for time in sorted(chosen, key=timeline.place)]


def frame_caption(frame: File) -> str:
    """Gives the text before a frame. Its time is on the timeline of its scan or its message."""
    time = frame.selection.time or 0.0
    clock = readable(later(frame.clock, time), with_date=True)
    details = [format_time(frame.offset + time), clock, frame.camera and f"camera {frame.camera}"]
    return f"\nThe footage at {', '.join(filter(None, details))}:"


def _stretch_line(timeline: Timeline, one: Match | Window) -> Line:
    text, rank = ("", round(10 * one.score)) if isinstance(one, Match) else (one.text, int(not one.still))
    at = timeline.place(one.start)
    return Line(at, at + one.end - one.start, f"{span(timeline, one.start, one.end)} {text}", rank)


def _middle_first(times: list[float], start: float, end: float) -> Iterator[float]:
    within = times[bisect.bisect_left(times, start) : bisect.bisect_left(times, end)]
    if not within:
        return
    for number in range(2 * MOST_FRAMES):
        yield within[int((0.5 + number * GOLDEN_RATIO) % 1 * len(within))]


def _frame(timeline: Timeline, asked: StoredScan, time: float) -> File:
    recording, own_time = timeline.locate(time)
    file = asked.files[recording.index].model_copy(
        update={"kind": "image", "offset": recording.start, "clock": recording.clock, "camera": recording.camera}
    )
    crop = asked.options.crop or file.selection.crop
    file.select(start=None, end=None, time=round(own_time, 3), crop=crop, track=recording.track)
    return file
