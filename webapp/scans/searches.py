"""The searches that tabs are watching. A search is kept nowhere: its index is, so asking again is quick."""

import time
from collections.abc import Sequence

from models.errors import UserError
from models.tasks.footage import Videos
from models.tasks.search.results import SearchOptions
from models.tasks.search.searcher import Search
from webapp.jobs import Jobs, TaskJob
from webapp.media import picker
from webapp.media.attachments import Attacher
from webapp.media.drafts import DraftFile
from webapp.state import AppState

AT_ONCE = 2
KEPT_FOR_EACH = 4  # searches that one owner may have
UNWATCHED_SECONDS = 150  # a hidden tab's timers may fire only once a minute


def videos_to_search(state: AppState, user: str, chosen: Sequence[DraftFile]) -> tuple[Videos, str]:
    """Also gives the user whose index serves. Watched footage is in the server's own."""
    paths = [state.media.find(file.url, picker.name_of(file.url)) for file in chosen]
    is_watched = all(any(map(path.is_relative_to, state.watched_folders)) for path in paths)
    index_of = "" if is_watched else user
    return picker.footage(state.media, chosen, state.manager.cache.of(index_of).lasting()), index_of


class SearchJob(TaskJob):
    """It goes on indexing when its tab has closed, and ends once that is done."""

    def __init__(self, state: AppState, owner: str, chosen: list[str], search: Search) -> None:
        super().__init__(state, owner, search)
        self.chosen = chosen
        self.search = search
        self.keep_open()

    def keep_open(self) -> None:
        self.abandoned_at = time.monotonic() + UNWATCHED_SECONDS
        self.search.expect_another()

    @property
    def is_abandoned(self) -> bool:
        return super().is_abandoned and (self.ended.is_set() or not self.search.is_indexing)


class Searches(Jobs[SearchJob]):
    def __init__(self, state: AppState) -> None:
        super().__init__(AT_ONCE, keeps_ended=True)
        self._state = state

    def begin(self, owner: str, chosen: Sequence[DraftFile], text: str, like: DraftFile | None) -> SearchJob:
        state = self._state
        options = SearchOptions.parse({"text": text})
        if not text.strip() and not like:
            raise UserError("Say what to look for.")
        example = like.as_attachment(Attacher(state, owner).content(like)) if like else None
        sender = state.access.sender(owner, owner)
        videos, index_of = videos_to_search(state, sender.user, chosen)
        search = Search(state.manager, videos, options, example, state.generation(), True, sender, index_of)
        job = SearchJob(state, owner, [file.url for file in chosen], search)
        for earlier in self.listed():
            if (earlier.owner, earlier.chosen) == (owner, job.chosen) and earlier.search.is_indexing:
                earlier.close()  # this one goes on from there
        self.start(job)
        surplus = [one for one in self.listed() if one.owner == owner][:-KEPT_FOR_EACH]
        for one in self.listed():
            if one in surplus or one.is_abandoned:
                self.drop(one)
        return job
