"""What static/search.js asks: to begin a search, how it stands, and to stop it."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from models.errors import UserError
from models.selection import Selection
from models.tasks.search.results import SearchResult
from webapp.media.drafts import DraftFile
from webapp.page.html import Templates
from webapp.scans.searches import Searches, SearchJob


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
        if job and (asked.stop or asked.files):
            job.close()
        if asked.files:
            job = self.searches.begin(owner, asked.files, asked.text, asked.like)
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
            "status": view.error(job.error) if job.error else step,
            "results": [self._result(job, result) for result in findings.results],
            "notes": view.notes([note for note in findings.notes if note.code != "clock"]),
        }

    @staticmethod
    def _result(job: SearchJob, result: SearchResult) -> dict[str, Any]:
        recording = result.recording
        selection = Selection(track=recording.track)
        file = DraftFile(url=job.files[recording.index].url or "", name=recording.file, selection=selection)
        return result.to_json() | {"file": file.model_dump(mode="json")}
