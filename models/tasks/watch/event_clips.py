"""Writes the clip of each event, from the files that its camera still has."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...conversation import Attachment
from ...errors import UserError
from ...media.loader import MediaLoader
from ...notes import Note
from ..clips import PAD_SECONDS, write_clip
from .camera import Camera
from .options import Event

LONGEST_CLIP = 30.0  # seconds from an event's start
QUIET_SECONDS = 10.0  # without footage, after which a clip waits for no more


@dataclass
class EventClips:
    loader: MediaLoader
    stopped: threading.Event
    warn: Callable[[Note], None]

    def write_due(self, cameras: list[Camera]) -> None:
        """A clip is written at once, and again when its event has ended."""
        for camera in cameras:
            for row in camera.store.run("SELECT * FROM events WHERE camera = ? AND clip_stage < 2", camera.name):
                end = min(row["start"] + LONGEST_CLIP, math.inf if row["is_open"] else row["end"] + PAD_SECONDS)
                is_final = camera.time >= end or time.monotonic() - camera.polled_at > QUIET_SECONDS
                if row["clip_stage"] and not is_final:
                    continue
                event = Event.model_validate_json(row["event"])
                target = Path(event.clip or "")
                try:
                    until = end if is_final else row["start"] + PAD_SECONDS
                    self.write(camera, row["start"] - 2 * PAD_SECONDS, until, target, holding=row["start"])
                except UserError as error:
                    if not row["clip_stage"] and not is_final:
                        continue
                    if not row["clip_stage"]:
                        self.warn(
                            Note("'{name}' was not written. {cause}", "clip_failed", name=target.name, cause=error)
                        )
                        with contextlib.suppress(OSError):
                            target.unlink()
                        event.clip = None
                stage = (1 + is_final, event.model_dump_json(), row["id"])
                camera.store.run("UPDATE events SET clip_stage = ?, event = ? WHERE id = ?", *stage)

    def write(self, camera: Camera, start: float, end: float, target: Path, holding: float) -> None:
        """Writes as much of a time range as is on the disk, provided that this is `holding` a certain moment."""
        pieces = []
        is_held = False
        for path, begins in camera.pieces(camera.name, start, end):
            with contextlib.suppress(UserError):
                media = self.loader.open(0, Attachment(path, path.name), self.stopped)
                first, last = max(0.0, start - begins), min(end - begins, media.source.duration)
                if last - first > 0.01:
                    pieces.append((media, first, last))
                    is_held |= first - 1 <= holding - begins <= last
        if not is_held:
            raise UserError("The footage of that time is no longer on the disk.")
        write_clip(self.loader, pieces, target, self.stopped)
