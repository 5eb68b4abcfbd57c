"""The one way from a question to the request that a model gets, for the page, `ask`, Python, a batch and the API.

What a question chooses is for the latest files that it suits: a time range and a clock for the videos that came last,
pages for the documents that came last, and a crop for any files that came last. The videos of one message are one
recording, and the model is told each one's place in it.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..conversation import Attachment, Request
from ..errors import UserError
from ..media.footage.recordings import Recording, clock_notes, lay_out
from ..media.footage.time_range import TimeRange, divide, elapsed, is_for_each
from ..media.kinds import is_surely_still
from ..media.loader import MediaLoader
from ..notes import Note
from ..results import Reply, Spoken, Video
from ..selection import Selection
from ..utils.time_of_day import later, readable
from ..utils.units import format_time


@dataclass(frozen=True)
class Contents:
    """Which of one message's files are videos, and which are documents, by their places among those files."""

    videos: list[Recording]
    documents: list[int]


Inspect = Callable[[int, list[Attachment]], Contents]  # it gets a message's place in the conversation, and its files


@dataclass(frozen=True)
class Prepared:
    """The numbers here count all of the request's attachments."""

    request: Request
    chosen: list[int]  # the files that the question's range, pages, crop or clock were applied to
    recordings: dict[int, Recording]


def by_opening(loader: MediaLoader, cancelled: threading.Event | None = None, user: str = "") -> Inspect:
    """Learns what files hold by opening them, which refuses one that cannot be read."""

    def inspect(place: int, files: list[Attachment]) -> Contents:
        opened = [
            loader.open(index, file.select(omitted=False), cancelled or threading.Event(), user=user)
            for index, file in enumerate(files)
        ]
        videos = [media for media in opened if media.source.kind == "video"]
        return Contents(lay_out(videos), [media.index for media in opened if media.source.page_count])

    return inspect


def prepare(
    request: Request,
    inspect: Inspect,
    selection: Selection = Selection(),  # noqa: B008 - it is frozen
    times: TimeRange = TimeRange(),  # noqa: B008
    reports_times: bool = False,
) -> Prepared:
    """Applies a question's `selection` and `times` to its files, and gives the videos their captions.

    The request's notes then say how the range was read, and what it misses. Files are inspected only where that can
    change the request, unless the front end `reports_times`: it then gets every recording, and notes on their clocks.
    """
    files = _Files(request, inspect)
    notes = files.choose(selection, times)
    recordings: dict[int, Recording] = {}
    for place, own in enumerate(files.by_message):
        is_wanted = reports_times or place == files.ranged or (not request.transcribed and _may_have_captions(own))
        if not own or not is_wanted:
            continue
        videos = files.ranged_videos if place == files.ranged else inspect(place, own).videos
        for video in videos:
            own[video.index] = replace(own[video.index], caption=_caption(videos, video, own[video.index].selection))
            recordings[files.number(place, video.index)] = video
        if reports_times and place in (files.ranged, len(request.messages) - 1):
            notes = clock_notes(videos, is_not_in_prompt=len(videos) == 1) + notes
    pairs = zip(request.messages, files.by_message, strict=True)
    messages = tuple(message.with_attachments(own) for message, own in pairs)
    prepared = replace(request, messages=messages, notes=(*request.notes, *notes))
    return Prepared(prepared, sorted(files.chosen), recordings)


def with_times(reply: Reply, recordings: Mapping[int, Recording]) -> Reply:
    """Puts each video's place and times of day beside the seconds in a reply.

    `recordings` are by their file's index in the conversation. Lone videos with no time of day add nothing.
    """

    def video(index: int, timestamps: Iterable[float]) -> Video:
        recording = recordings[index]
        return Video(
            index=index,
            file=recording.file,
            offset=recording.start,
            clock=later(recording.clock, 0),
            clock_source=recording.clock_source,
            clocks=[later(recording.clock, time) for time in timestamps if recording.clock],
        )

    def timed(words: Spoken) -> Spoken:
        recording = recordings.get(words.index)
        if not recording or not recording.clock:
            return words
        clocks = {"clock_start": later(recording.clock, words.start), "clock_end": later(recording.clock, words.end)}
        return words.model_copy(update=clocks)

    if not any(recording.clock or recording.start for recording in recordings.values()):
        return reply
    videos = [video(shown.index, shown.timestamps) for shown in reply.media if shown.index in recordings]
    return reply.model_copy(update={"videos": videos, "transcript": [*map(timed, reply.transcript)]})


class _Files:
    """A request's files, while a question's choices are applied to them."""

    def __init__(self, request: Request, inspect: Inspect) -> None:
        self.by_message = [message.attachments for message in request.messages]
        self.chosen: set[int] = set()
        self.ranged: int | None = None  # the message that the range or the clock is for
        self.ranged_videos: list[Recording] = []
        self._inspect = inspect

    def number(self, place: int, index: int) -> int:
        return sum(map(len, self.by_message[:place])) + index

    def choose(self, selection: Selection, times: TimeRange) -> list[Note]:
        latest_first = [place for place, files in enumerate(self.by_message) if files][::-1]
        if selection.crop and not latest_first:
            raise UserError("There is no file to crop. Attach one, or leave out the crop.")
        if selection.crop:
            self._select(latest_first[0], range(len(self.by_message[latest_first[0]])), crop=selection.crop)
        if selection.pages:
            self._choose_pages(latest_first, selection.pages)
        if times or selection.clock:
            return self._choose_times(latest_first, selection.clock, times)
        return []

    def _select(self, place: int, indexes: Iterable[int], **changes: object) -> None:
        files = self.by_message[place]
        for index in indexes:
            files[index] = files[index].select(**changes)
            self.chosen.add(self.number(place, index))

    def _choose_pages(self, places: list[int], pages: str) -> None:
        for place in places:
            narrowed = [file.select(pages=pages) for file in self.by_message[place]]  # so that no other page is read
            if documents := self._inspect(place, narrowed).documents:
                return self._select(place, documents, pages=pages)
        raise UserError("Pages were chosen, and there is no document.")

    def _choose_times(self, places: list[int], clock: str, times: TimeRange) -> list[Note]:
        for place in places:
            if videos := self._inspect(place, self.by_message[place]).videos:
                break
        else:
            if clock:
                raise UserError("{@clock} gives the time of day of a video, and there is none.")
            raise UserError("A time range needs a video, and there is none. For a document, choose pages.")
        if clock:
            self._select(place, [videos[0].index], clock=clock)
            videos = self._inspect(place, self.by_message[place]).videos
        self.ranged = place
        self.ranged_videos = videos
        return self._divide(place, videos, times) if times else []

    def _divide(self, place: int, videos: list[Recording], times: TimeRange) -> list[Note]:
        """Gives each video its part of a range, which runs across them all."""
        divided = divide(videos, *times)
        notes = list(divided.notes)
        if _may_mean_each(videos, times):
            notes.append(
                Note(
                    "The time range runs across the videos, one after another. "
                    "For the same part of every video, write its start as 'each {start}'.",
                    "range_across_videos",
                    start=format_time(elapsed(times.start) or 0),
                )
            )
        for video, part in zip(videos, divided.parts, strict=True):
            start, end = part or (None, None)
            self._select(place, [video.index], start=start, end=end, omitted=not part)
            if not part:
                notes.append(
                    Note(
                        "'{name}' was left out, since the time range holds nothing of it.",
                        "outside_range",
                        name=video.file,
                    )
                )
        return notes


def _may_mean_each(videos: Sequence[Recording], times: TimeRange) -> bool:
    """Whether a range across several videos would also fit within every one of them."""
    if len(videos) == 1 or not times.is_elapsed or is_for_each(*times):
        return False
    latest = max(elapsed(bound) or 0 for bound in times)
    return 0 < latest <= min(video.duration for video in videos)


def _may_have_captions(files: Sequence[Attachment]) -> bool:
    return len(files) > 1 and sum(bool(file.frames) or not is_surely_still(file.path) for file in files) > 1


def _caption(videos: Sequence[Recording], video: Recording, selection: Selection) -> str:
    """What the model reads before a video. One that is alone gets nothing, unless the user gave its time of day."""
    if len(videos) == 1 and video.clock_source != "user":
        return ""

    def moment(seconds: float) -> str:
        clock = readable(later(video.clock, seconds), with_date=not seconds)
        return format_time(video.start + seconds) + (f" (time of day {clock})" if clock else "")

    name = " ".join(video.file.encode(errors="replace").decode().split())
    which = f"Video {videos.index(video) + 1} of {len(videos)}" if len(videos) > 1 else "The video"
    caption = f'{which}, "{name}", starts at {moment(0)}.'
    if selection.has_range:
        end = min(selection.end or video.duration, video.duration)
        caption += f" It is shown from {moment(selection.start or 0)} to {moment(end)}."
    return caption + "\n"
