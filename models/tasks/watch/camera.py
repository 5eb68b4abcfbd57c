"""Turns one camera's polls into events, and accounts for every second that was not watched."""

import io
import itertools
import math
import re
import threading
import time
import uuid
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from PIL import Image

from ...errors import UserError
from ...media.decode.live import STEPS, Poll
from ...media.frames import as_attachment
from ...media.source import DecodedFrames
from ..judge import Judgement
from .lookout import Lookout
from .options import Event, WatchOptions
from .store import Store, StoreError

Pieces = Callable[[str, float, float], list[tuple[Path, float]]]  # a camera's files in a time range, with their starts
LONGEST_STEP = 5.0  # seconds between two polls within one watched stretch
LEAST_BREAK = 60.0  # a thing that is in view both before and after a shorter break is taken to have stayed
SLOW_SECONDS = 15.0  # of waiting for one answer, after which that is told
GAP_PAUSES = (10.0, 900.0)  # the least and the most between two reports of skipped frames
TOO_SLOW = "The model cannot keep up."


def clock_at(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(timespec="seconds")


def as_jpeg(picture: Image.Image) -> bytes:
    picture.save(data := io.BytesIO(), "JPEG", quality=80)
    return data.getvalue()


class Camera:
    """One thread brings it its polls. Another calls `check` now and then."""

    def __init__(
        self, name: str, store: Store, lookout: Lookout, options: WatchOptions, pieces: Pieces, patience: float
    ) -> None:
        """Frames are skipped once the model has taken `patience` seconds longer than the footage lasts."""
        self.name = name
        self.store = store
        self.pieces = pieces
        self.preview: Image.Image | None = None
        self.polled_at = time.monotonic()
        self._lookout = lookout
        self._options = options
        self._patience = patience
        last = store.run("SELECT id, end FROM watched WHERE camera = ? ORDER BY id DESC LIMIT 1", name)
        self._stretch: int | None = last[0]["id"] if last else None
        self.time: float = last[0]["end"] if last else 0.0  # up to which it has been looked through
        told = store.run("SELECT * FROM events WHERE camera = ? AND kind LIKE 'o%' ORDER BY id DESC LIMIT 1", name)
        self.is_offline = bool(told) and told[0]["kind"] == "offline"
        self._online_at: float = told[0]["start"] if told else 0.0
        self._debt = 0.0  # seconds by which the model has taken longer than the footage lasts
        self._owed: Poll | None = None  # the latest frame that was not judged. Its thing may still be there
        self._is_owed_at_once = True  # and else only once the picture changes
        self._asking: tuple[float, float] | None = None  # since when, and about which time
        self._gap: tuple[float, float, str] | None = None  # that has not been told yet
        self._gap_told_at = -math.inf
        self._gap_pause = GAP_PAUSES[0]
        self._lock = threading.RLock()

    @property
    def accounted_until(self) -> float:
        """All before this time has been watched, or told as a gap. After a kill, the rest is not."""
        return min(self.time, gap[0]) if (gap := self._gap) else self.time

    @property
    def has_untold_gap(self) -> bool:
        return self._gap is not None

    def see(self, poll: Poll, is_live: bool) -> None:
        self.polled_at = time.monotonic()
        self.preview = poll.preview or self.preview
        step = poll.time - self.time
        follows_on = abs(step) <= LONGEST_STEP and not self.is_offline and not poll.lost_since
        if self.is_offline:
            self.is_offline = False
            self._online_at = math.ceil(poll.time)
            self._tell("online", self._online_at, "It is being watched again.")
        if abs(step) > max(self._options.cooldown, LEAST_BREAK):
            self.store.run(
                "UPDATE events SET is_open = 0, end = max(end, ?) WHERE camera = ? AND is_open", self.time, self.name
            )
        if poll.lost_since:
            self.skip(poll.lost_since, poll.time, "Some of the stream was lost.")
        self._debt = max(0.0, self._debt - abs(step))
        owed = self._owed
        if poll.is_first and self.store.is_new and not poll.changes:
            # What a stream shows at the start is the scene. A first file may have been begun for what it shows.
            self._owed, self._is_owed_at_once = None if is_live else poll, False
        elif poll.picture:
            for one in (owed, poll) if owed and not self._is_owed_at_once else (poll,):
                self._look(one, is_live)
        elif owed and self._is_owed_at_once and not self._debt:
            self._look(owed, is_live)
        self.time = poll.time
        self.polled_at = time.monotonic()
        if not follows_on:
            [(self._stretch,)] = self.store.run(
                "INSERT INTO watched VALUES (NULL, ?, ?, 0) RETURNING id", self.name, poll.time
            )
        self.store.run("UPDATE watched SET end = ? WHERE id = ?", self.accounted_until, self._stretch)

    def _look(self, poll: Poll, is_live: bool) -> None:
        assert poll.picture
        self._owed, self._is_owed_at_once = poll, True
        cause = TOO_SLOW
        if self._debt <= self._patience:
            began = time.monotonic()
            self._asking = began, poll.time
            try:
                frame = as_attachment(poll.picture, uuid.uuid4().hex)
                verdicts = self._lookout.judge(frame)
                self._owed = None
                for thing, verdict in verdicts.items():
                    if verdict:
                        self._conclude(thing, verdict, poll.time, frame)
                cause = "" if all(verdicts.values()) else "The model said neither yes nor no."
            except StoreError:
                raise
            except UserError as error:
                cause = f"The model failed. {error}"
                self._debt += LONGEST_STEP
            finally:
                self._asking = None
            waited = time.monotonic() - began
            self._debt += waited if is_live else min(waited, self._patience / 2)  # a file can wait for a model to load
        if cause:
            self.skip(poll.time - STEPS[-1], poll.time + STEPS[-1], cause)

    def _conclude(self, thing: str, verdict: Judgement, at: float, frame: DecodedFrames) -> None:
        """A match goes by the footage's own time, so footage that is watched twice after a kill is told once."""
        own = "camera = ?1 AND find = ?2 AND start <= ?3 + 1"
        if not verdict.is_found:
            self.store.run(
                f"UPDATE events SET is_open = 0, end = ?3 WHERE {own} AND is_open AND end < ?3", self.name, thing, at
            )
            return
        latest = f"SELECT max(id) FROM events WHERE {own} AND (is_open OR ?3 <= end + ?4)"
        extend = "UPDATE events SET is_open = is_open OR end < ?3, end = max(end, ?3)"
        going_on = f"{extend} WHERE id = ({latest}) RETURNING id"
        if self.store.run(going_on, self.name, thing, at, self._options.cooldown):
            return
        text = self._lookout.describe(frame, thing)
        found: dict[str, Any] = {"find": thing, "score": round(verdict.score, 3), "clip": self._clip_name(at)}
        event = Event(event="match", camera=self.name, clock=clock_at(at), text=text, **found)
        self.store.tell(event, at, at, as_jpeg(frame.pictures[0]))

    def _clip_name(self, at: float) -> str | None:
        """A name is taken by making its file, so that no event's clip replaces another's."""
        if not (folder := self._options.clips):
            return None
        stem = re.sub(r"[^\w-]+", "_", self.name)[:40] + datetime.fromtimestamp(at).strftime("_%H%M%S")
        for number in itertools.count(1):
            try:
                (path := folder / (f"{stem}_{number}.mp4" if number > 1 else f"{stem}.mp4")).touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError:  # whoever writes it says why
                pass
            return str(path)
        return None

    def go_offline(self, cause: str) -> None:
        with self._lock:
            if not self.is_offline:
                self.check(is_last=True)
                self.is_offline = True
                self._tell(
                    "offline", max(self.time, self._online_at) or time.time(), f"It is not being watched: {cause}."
                )

    def skip(self, start: float, end: float, cause: str) -> None:
        with self._lock:
            earlier = self._gap or (start, end, cause)
            self._gap = min(start, earlier[0]), max(end, earlier[1]), cause
            self.check()

    def check(self, is_last: bool = False) -> None:
        """Tells what has been skipped: at once the first time, and ever more seldom while that goes on."""
        with self._lock:
            now = time.monotonic()
            if (asking := self._asking) and now - asking[0] > SLOW_SECONDS:
                self._asking = None
                self._tell("behind", asking[1], "The model is slow to answer, so events may be told late.")
            since = now - self._gap_told_at
            if self._gap and (is_last or since >= self._gap_pause):
                start, end, cause = self._gap
                until = clock_at(math.ceil(end))
                self._tell("behind", start, f"{cause} It was not fully watched until {until[11:]}.", end, until)
                self._gap, self._gap_told_at = None, now
                self._gap_pause = (
                    min(2 * self._gap_pause, GAP_PAUSES[1]) if since < 2 * self._gap_pause else GAP_PAUSES[0]
                )

    def _tell(self, kind: str, start: float, text: str, end: float | None = None, until: str | None = None) -> None:
        fields = {"event": kind, "camera": self.name, "clock": clock_at(start), "until": until, "text": text}
        self.store.tell(Event.model_validate(fields), start, end or start)
