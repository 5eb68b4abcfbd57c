"""The searches that tabs are watching. A search is kept nowhere: its index is, so asking again is quick."""

import time
from collections.abc import Sequence
from pathlib import Path

from models.errors import UserError
from models.tasks.footage import Videos
from models.tasks.inputs import say_passed_over
from models.tasks.search.results import SearchOptions
from models.tasks.search.searcher import Search
from webapp.jobs import Jobs, TaskJob
from webapp.media import picker
from webapp.media.attachments import Attacher
from webapp.media.drafts import DraftFile
from webapp.state import AppState
from webapp.store.conversation import File

AT_ONCE = 2
KEPT_FOR_EACH = 4  # searches that one owner may have
UNWATCHED_SECONDS = 150  # a hidden tab's timers may fire only once a minute


class SearchJob(TaskJob):
    def __init__(self, state: AppState, owner: str, files: list[File], search: Search) -> None:
        super().__init__(state, owner, search)
        self.files = files
        self.search = search
        self.keep_open()

    def keep_open(self) -> None:
        self.abandoned_at = time.monotonic() + UNWATCHED_SECONDS
        self.search.expect_another()


class Searches(Jobs[SearchJob]):
    def __init__(self, state: AppState) -> None:
        super().__init__(AT_ONCE, keeps_ended=True)
        self._state = state

    def begin(self, owner: str, chosen: Sequence[DraftFile], text: str, like: DraftFile | None) -> SearchJob:
        state = self._state
        options = SearchOptions.parse({"text": text})
        if not text.strip() and not like:
            raise UserError("Say what to look for.")
        picker.check_count(len(chosen))
        passed_over: list[Path] = []
        groups = picker.videos(state.media, chosen, passed_over)
        files = [file for group in groups for file in group]
        if not files:
            raise UserError("There is no video to search in what was chosen.")
        videos = Videos([state.attachment_or_error(owner, "", file) for file in files], say_passed_over(passed_over))
        example = like.as_attachment(Attacher(state, owner).content(like)) if like else None
        sender = state.access.sender(owner, owner)
        search = Search(state.manager, videos, options, example, state.generation(), True, sender)
        job = SearchJob(state, owner, files, search)
        self.start(job)
        surplus = [one for one in self.listed() if one.owner == owner][:-KEPT_FOR_EACH]
        for one in self.listed():
            if one in surplus or one.is_abandoned:
                self.drop(one)
        return job
