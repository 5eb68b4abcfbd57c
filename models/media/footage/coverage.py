"""When each camera recorded: the recordings on one clock, the gaps between them, and which follow on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ...utils.time_of_day import DAY, as_iso, instants, nearest, wall_time
from .recordings import OVERLAP, Recording, starts


@dataclass(frozen=True)
class Gap:
    """A time between two of a camera's files in which it recorded nothing."""

    camera: str
    start: datetime
    end: datetime


class Coverage:
    """When each camera recorded. The lists are in the order of the recordings."""

    def __init__(self, recordings: Sequence[Recording]) -> None:
        self.recordings, self.starts = recordings, starts(recordings)
        self.cameras = list(dict.fromkeys(one.camera for one in recordings))
        self._origin = min(filter(None, self.starts), default=None)
        self.follows_on = [number > 0 and self._follows_on(number) for number in range(len(recordings))]
        self.places = self._places()  # of each one's first frame on the clock that all cameras share, in seconds
        self.gaps = sorted((gap for camera in self.cameras for gap in self._gaps(camera)), key=lambda gap: gap.start)
        self.length = max((at + one.duration for at, one in zip(self.places, recordings, strict=True)), default=0.0)
        days = {
            wall_time(start + timedelta(seconds=at)).date()
            for start, one in zip(self.starts, recordings, strict=True)
            if start
            for at in (0, one.duration)
        }
        self.needs_dates = len(days) > 1 or len(self.cameras) > 1 or bool(self.gaps)

    @property
    def breaks(self) -> set[float]:
        """The times on the timeline at which another camera begins, or the same one after a gap."""
        return {one.start for one, follows_on in zip(self.recordings, self.follows_on, strict=True) if not follows_on}

    def _follows_on(self, number: int) -> bool:
        """Files whose times are not known, or are only those of a copy, are taken to."""
        before, one = self.recordings[number - 1 : number + 1]
        earlier, start = self.starts[number - 1 : number + 1]
        if before.camera != one.camera or not (earlier and start):
            return before.camera == one.camera
        is_late = start - earlier > timedelta(seconds=before.duration) + OVERLAP
        return not is_late and (start >= earlier or one.clock_source == "metadata")

    def _places(self) -> list[float]:
        places: list[float] = []
        ends = dict.fromkeys(self.cameras, 0.0)
        for one, start, follows_on in zip(self.recordings, self.starts, self.follows_on, strict=True):
            has_own_clock = start and not (follows_on and one.clock_source == "metadata")
            places.append(self.place_of(start) if start and has_own_clock else ends[one.camera])
            ends[one.camera] = places[-1] + one.duration
        return places

    def place_of(self, moment: datetime) -> float:
        return round((moment - (self._origin or moment)).total_seconds(), 3)

    def places_at(self, time_of_day: datetime) -> list[float]:
        """The places at which a clock on the wall shows a time, on each day of the footage."""
        if not self._origin:
            return []
        first = wall_time(nearest(time_of_day, self._origin))
        days = [first + number * DAY for number in range(int(self.length // DAY.total_seconds()) + 2)]
        moments = [one for day in days for one in instants(day)] if self._origin.tzinfo else days
        return [place for place in map(self.place_of, moments) if 0 <= place <= self.length]

    def clock_at(self, place: float) -> str:
        return as_iso(self._origin + timedelta(seconds=place)) if self._origin else ""

    def spans(self, camera: str) -> list[tuple[datetime, datetime]]:
        """The stretches that a camera recorded without a gap, where their times of day are known."""
        own = ((start, one) for start, one in zip(self.starts, self.recordings, strict=True) if one.camera == camera)
        spans: list[tuple[datetime, datetime]] = []
        for start, end in sorted((start, start + timedelta(seconds=one.duration)) for start, one in own if start):
            if spans and start <= spans[-1][1] + OVERLAP:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            else:
                spans.append((start, end))
        return spans

    def _gaps(self, camera: str) -> list[Gap]:
        """Odd files beside the cameras' own, such as a Tesla's `event.mp4`, leave no gaps between them."""
        if (
            not camera
            and len(self.cameras) > 1
            and all(one.camera or one.clock_source != "name" for one in self.recordings)
        ):
            return []
        return [Gap(camera, earlier[1], later[0]) for earlier, later in itertools.pairwise(self.spans(camera))]
