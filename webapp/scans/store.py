"""A scan's timeline and thumbnails, as files in its conversation's folder.

They are kept out of the database, so that a night's windows do not slow every change to their conversation.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from models.tasks.scan.timeline import Match, Timeline, Window
from models.utils.lru import Lru
from webapp.store.notes import read_notes, write_notes

_loaded: Lru[Timeline] = Lru(50_000)  # windows and cues


@dataclass(frozen=True)
class Snapshot:
    """While `revision` stays the same, windows are only added to the end of the timeline's, in any order of time."""

    revision: str
    timeline: Timeline

    def in_order(self) -> Timeline:
        windows = sorted(self.timeline.windows, key=lambda window: window.start)
        return self.timeline.model_copy(update={"windows": windows})


@dataclass(frozen=True)
class ScanStore:
    folder: Path
    scan: str  # the id of its entry

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.scan}.json"

    @property
    def answers(self) -> Path:
        """The folder from which an unfinished scan resumes."""
        return self.folder / f"{self.scan}.answers"

    def thumbnail(self, stretch: Window | Match) -> str:
        """Names a thumbnail. In a scan of changed files, another window may have the same start."""
        times = f"{stretch.start:.3f} {stretch.end:.3f}" if isinstance(stretch, Window) else stretch.best
        key = f"{times} {stretch.file}".encode(errors="replace")
        return f"{self.scan}.{hashlib.sha256(key).hexdigest()[:12]}.jpg"

    def picture(self, stretch: Window | Match) -> bytes:
        """Reads a thumbnail, or nothing if there is none."""
        try:
            return (self.folder / self.thumbnail(stretch)).read_bytes()
        except FileNotFoundError:
            return b""

    def keep_thumbnail(self, stretch: Window | Match, picture: bytes) -> None:
        (self.folder / self.thumbnail(stretch)).write_bytes(picture)

    def save(self, timeline: Timeline) -> None:
        fields = timeline.model_dump(exclude={"notes", "gaps", "matches"})
        fields |= {"notes": write_notes(timeline.notes), "matches": [dict(match) for match in timeline.matches]}
        unfinished = self._path.with_suffix(".part")
        unfinished.write_bytes(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
        unfinished.replace(self._path)

    def load(self) -> Snapshot:
        """Gives an empty timeline if the file is missing or damaged. Running the scan again writes it anew."""
        try:
            status = self._path.stat()
            revision = f"{status.st_mtime_ns}-{status.st_size}"
            if (timeline := _loaded.get((self._path, revision))) is None:
                fields = json.loads(self._path.read_bytes())
                timeline = Timeline.model_validate(fields | {"notes": []})
                timeline.notes = [*read_notes(fields["notes"])]
                _loaded.put((self._path, revision), timeline, 100 + len(timeline.windows) + len(timeline.transcript))
        except (FileNotFoundError, ValueError):
            return Snapshot("", Timeline())
        return Snapshot(revision, timeline)
