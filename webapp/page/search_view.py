"""What static/search.js asks: to begin a search, how it stands, and to stop it."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from models import limits
from models.errors import UserError
from models.selection import Selection
from models.tasks.clips import PAD_SECONDS
from models.tasks.search.results import SearchResult
from models.utils.units import format_time
from webapp.media.drafts import DraftFile
from webapp.page.html import Templates
from webapp.scans.searches import Searches

SHORTENED_SECONDS = 60


class SearchPoll(BaseModel):
    search: str = ""  # the one that the tab has. With `files`, it is stopped and another begins
    stop: bool = False
    files: list[DraftFile] = Field([], fail_fast=True)
    text: str = ""
    like: DraftFile | None = None


@dataclass(frozen=True)
class SearchView:
    searches: Searches
    view: Templates

    def poll(self, owner: str, asked: SearchPoll) -> dict[str, Any]:
        job = self.searches.find(owner, "", asked.search)
        begun = self.searches.begin(owner, asked.files, asked.text, asked.like) if asked.files else None
        if job and (asked.stop or begun):  # a search that is refused leaves the one before it running
            job.close()
        job = begun or job
        if job is None:
            raise UserError("The search was interrupted. Search again, and it goes on from what it has indexed.")
        job.keep_open()
        progress = None if job.ended.is_set() else job.progress
        findings = job.search.findings
        view = self.view
        step = view["common"].step(progress.text, progress.done, progress.total) if progress else ""
        return {
            "search": job.id,
            "running": bool(progress),
            "indexing": job.search.is_indexing,
            "status": view.error(job.error) if job.error else step,
            "results": [self._result(result) for result in findings.results],
            "notes": view.notes([note for note in findings.notes if note.code != "clock"]),
        }

    def _result(self, result: SearchResult) -> dict[str, Any]:
        recording = result.recording
        selection = Selection(track=recording.track)
        file = DraftFile(url=result.path.as_uri(), name=recording.file, selection=selection)
        return result.to_json() | {"file": file.model_dump(mode="json"), "clip": self._clip(result)}

    def _clip(self, result: SearchResult) -> dict[str, str]:
        """The range that is saved of a result, with a note if that is not all of it."""
        start, end, note = max(0.0, result.start - PAD_SECONDS), result.end + PAD_SECONDS, ""
        if end - start > limits.EXCERPT_SECONDS:
            start = max(start, min(result.time - SHORTENED_SECONDS / 2, end - SHORTENED_SECONDS))
            end = start + SHORTENED_SECONDS
            length = format_time(result.end - result.start)
            note = self.view.t("Of this result's {length}, the clip has the minute with the best frame.", length=length)
        return {"start": f"{start:.3f}", "end": f"{end:.3f}", "note": note}
