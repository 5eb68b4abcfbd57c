"""Everything that can be done to a conversation. Each action is one transaction on what is stored.

A transaction holds up every other writer. So an action that reads or copies attachments does that first, on a copy of
the conversation, while it holds only that conversation's lock.
"""

import contextlib
import functools
import hashlib
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from models.conversation import Request
from models.errors import UserError
from models.media.footage.recordings import check_clock
from models.media.footage.time_range import TimeRange
from models.selection import Selection
from models.serving.answer import Answer
from models.settings import Generation
from models.tasks.inputs import say_passed_over
from models.tasks.scan.timeline import ScanOptions, Timeline
from models.utils.slots import KeyedLock
from webapp.auth import user_data
from webapp.chat import questions
from webapp.chat.answer import AnswerJob
from webapp.chat.choosing import Chooser
from webapp.chat.prefetches import Box, Prefetches
from webapp.jobs import Jobs, TaskJob
from webapp.media import drafts, picker, recordings
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft
from webapp.scans.scans import Scans
from webapp.scans.searches import Searches
from webapp.state import AppState
from webapp.store.conversation import TITLE_LENGTH, Choice, Conversation, Entry, File, StoredScan, new_id, stale
from webapp.store.files import EXPIRY_SECONDS
from webapp.store.history import GoneError

FIRST_POLL_SECONDS = 30  # within which a tab that asked comes to watch
_attempt_locks = KeyedLock()


class Attempt:
    """Makes sending harmless to repeat, for a tab that never got the reply to its first try.

    The ids follow from a key that the tab chose, so a second try finds the first's work, even after a restart.
    """

    def __init__(self, owner: str, conversation: str, key: str = "", choice: Choice | None = None) -> None:
        """An attempt that names no `conversation` begins one."""
        digest = hashlib.sha256(f"{owner} {conversation} {key or new_id()}".encode(errors="replace")).hexdigest()
        self.owner = owner
        self.choice = choice or Choice()
        self.is_new = not conversation
        self.conversation = conversation or digest[:32]
        self.entry = digest[32:]  # the id of the answer or the scan
        self.lock = _attempt_locks.take(digest)  # held by each try, from its check to its start


class Chats:
    def __init__(self, state: AppState) -> None:
        self.state = state
        self.answers = Jobs[AnswerJob]()
        self.scans = Scans(state)
        self.searches = Searches(state)
        self.tasks = Jobs[TaskJob]()  # the scans and searches of Gradio's API
        self.prefetches = Prefetches(self.scans)
        self._seen: dict[str, float] = {}  # when each unsaved conversation was last on show
        self._shown_until: dict[tuple[str, str], float] = {}  # by conversation and tab, on that tab's word
        self._locks = KeyedLock()  # by conversation. It makes an action and the start of its answer one step

    def writing(self, owner: str, conversation: str) -> AnswerJob | None:
        return self.answers.find(owner, conversation)

    def _all_writing(self, owner: str, conversation: str) -> list[AnswerJob]:
        return self.answers.listed(conversation) if self.writing(owner, conversation) else []

    def has_begun(self, attempt: Attempt) -> bool:
        if self.answers.find(attempt.owner, attempt.conversation, attempt.entry):
            return True
        stored = self.state.store(attempt.owner).history.load(attempt.owner, attempt.conversation)
        return bool(stored and (attempt.is_new or any(entry.id == attempt.entry for entry in stored.entries)))

    def earlier(self, owner: str, conversation: str, replaces: str) -> tuple[Conversation, list[Entry]]:
        """A conversation, and the messages that a new question would follow."""
        stored = self.state.store(owner).history.load(owner, conversation) or Conversation(id=conversation, owner=owner)
        return stored, stored.path(_question(stored, replaces).parent if replaces else None)

    def box(
        self, owner: str, conversation: str, replaces: str, draft: Draft, generation: Generation, model: str
    ) -> Box:
        offer = self.state.models.get(model)
        generation = self.state.models.for_model(offer, generation)
        return Box(*self.earlier(owner, conversation, replaces), draft, generation, offer.manager)

    def send(
        self, attempt: Attempt, draft: Draft, generation: Generation, replaces: str = "", box_key: str = ""
    ) -> None:
        """A question that `replaces` another is a new version of it."""
        with contextlib.ExitStack() as on_failure:
            prefetch = self.prefetches.take(attempt.owner, box_key)
            on_failure.callback(self.prefetches.end, prefetch)
            if not draft.text.strip() and not draft.files:
                raise UserError("The prompt is empty. Ask something, or attach a file.")
            attacher = Attacher(self.state, attempt.owner, attempt.conversation)
            box = self.box(attempt.owner, attempt.conversation, replaces, draft, generation, attempt.choice.model)
            made = questions.from_draft(self.scans, box.stored, box.earlier, draft)
            question = made.entry
            question.choice = attempt.choice

            def ask(stored: Conversation) -> Entry:
                if draft.range and stored.head != box.stored.head:  # the range might now be for other files
                    raise stale()
                question.parent = _question(stored, replaces).parent if replaces else stored.head
                stored.add(question)
                return question

            with attacher.keeping(made.drafted, question.files, made.subtitles):
                attacher.inherit_subtitles(question.files, [file for entry in box.earlier for file in entry.files])
                joined = self.prefetches.to_join(prefetch, box)
                models = [key for key in (attempt.choice.model, attempt.choice.compared) if key is not None]
                self._answer(
                    attempt, ask, generation, models, "", joined, functools.partial(self.prefetches.end, prefetch)
                )
            on_failure.pop_all()
        self.state.uploads.discard(attempt.owner, [file.path for file in draft.files])

    def segment(self, owner: str, conversation: str, scan: str, times: TimeRange) -> Draft:
        """The draft that asks about a segment of a scan."""
        stored = self.load(owner, conversation)
        return questions.segment(self.scans, stored, stored.entry(scan), times)

    def scan(self, attempt: Attempt, draft: Draft, attached: str, options: ScanOptions, generation: Generation) -> None:
        """Scans a draft's files and folders, or else the video that is `attached` to the conversation already."""
        owner, conversation = attempt.owner, attempt.conversation
        offer = self.state.models.get(attempt.choice.model)
        generation = self.state.models.for_model(offer, generation)
        attacher, chosen = (
            Attacher(self.state, owner, conversation),
            [f for f in draft.files if not f.selection.omitted],
        )
        picker.check_count(len(chosen))
        chosen, subtitles = drafts.split_subtitles(chosen)
        uploads = [file for file in chosen if not file.url]
        kept = attacher.describe(uploads, [attacher.open(*numbered) for numbered in enumerate(uploads)])
        groups = picker.videos(self.state.media, [one for one in chosen if one.url], passed_over := list[Path]())
        picked, uploaded = iter(groups), iter(kept)
        files = [file for one in chosen for file in (next(picked) if one.url else [next(uploaded)])]
        with attacher.keeping(uploads, kept, subtitles), self._locks.take(conversation):
            with self._change(owner, conversation, attempt.is_new) as stored:
                if video := stored.files().get(attached):
                    files.append(_whole(self.state, stored, video))
                if not files:
                    raise UserError("There is no video to scan in what was chosen.")
                if still := next((file for file in files if file.kind != "video"), None):
                    raise picker.not_a_video(still.name)
                given = [*generation.model_fields_set]
                asked = StoredScan(
                    files=files, options=options, generation=generation, given=given, notes=say_passed_over(passed_over)
                )
                asked.model = offer.key
                stored.add(Entry(parent=stored.head, role="user", text=draft.text, choice=attempt.choice))
                stored.add(Entry(id=attempt.entry, parent=stored.head, role="assistant", text="", scan=asked))
                self.state.folder_of(owner, conversation).mkdir(parents=True, exist_ok=True)
                self.scans.store(owner, conversation, attempt.entry).save(Timeline(find=options.find))
            self.keep_open(owner, conversation, FIRST_POLL_SECONDS)
            self.scans.begin(owner, conversation, attempt.entry, asked)
        self.state.uploads.discard(owner, [file.path for file in draft.files])

    def retry(self, attempt: Attempt, head: str, generation: Generation, other_model: str | None = None) -> None:
        """Adds another version of the last answer, to the very same question. Another model's goes beside the last."""

        def ask(stored: Conversation) -> Entry:
            question = _last_question(stored, head)
            if stored.entry(head).scan:
                raise stale()
            return question

        if other_model is None:
            self._answer(attempt, ask, generation, [attempt.choice.model])
        else:
            self._answer(attempt, ask, generation, [other_model], beside=head)

    def _answer(
        self,
        attempt: Attempt,
        ask: Callable[[Conversation], Entry],
        generation: Generation,
        models: list[str],
        beside: str = "",
        prefetch: Answer | None = None,
        afterwards: Callable[[], None] = lambda: None,
    ) -> None:
        """Each of the `models` writes a version. The conversation goes on from the first."""
        owner, conversation, pool = attempt.owner, attempt.conversation, self.state.models
        offers = [pool.get(key) for key in models]
        with self._locks.take(conversation):
            copy = self._copy(owner, conversation, attempt.is_new)
            question = ask(copy)
            chooser = Chooser(self.scans, copy, copy.path(question.id))
            extras = chooser.extras()
            messages, notes = questions.messages(chooser, extras)
            sender = self.state.access.sender(owner, conversation)
            request = Request(
                messages, generation, sender=sender, pauses_at_question=bool(question.files or question.focus)
            )
            offers[0].manager.check(request)
            with self._change(owner, conversation, attempt.is_new) as stored:
                if all(entry.id != question.id for entry in stored.entries):
                    stored.add(question)
                folder = self.state.folder_of(owner, conversation)
            files = [file.id for entry in stored.path(question.id) for file in entry.files]
            for number, offer in enumerate(offers):
                entry = Entry(id=attempt.entry, parent=question.id, role="assistant", text="", frames=extras)
                entry.model = offer.manager.model if len(pool.offers) > 1 else ""
                entry.beside = beside
                if number:
                    entry.id, entry.beside, prefetch, afterwards = new_id(), attempt.entry, None, lambda: None
                answer = offer.manager.submit(replace(request, generation=pool.for_model(offer, generation)), prefetch)
                job = AnswerJob(self.state, owner, conversation, folder, entry, answer, files, notes, afterwards)
                job.is_compared = bool(number)
                self.answers.start(job)
            self.keep_open(owner, conversation, FIRST_POLL_SECONDS)

    def load(self, owner: str, conversation: str) -> Conversation:
        if (stored := self.state.store(owner).history.load(owner, conversation)) is None:
            raise stale()
        return stored

    def _change(
        self, owner: str, conversation: str, is_new: bool = False
    ) -> contextlib.AbstractContextManager[Conversation]:
        self._check_not_writing(owner, conversation)
        return self.state.store(owner).history.change(owner, conversation, is_new)

    def _copy(self, owner: str, conversation: str, is_new: bool = False) -> Conversation:
        """Gives what `_change` would give, with no transaction, and stores nothing."""
        self._check_not_writing(owner, conversation)
        stored = self.state.store(owner).history.load(owner, conversation)
        if stored is None and not is_new:
            raise GoneError("This conversation has been deleted.")
        return stored or Conversation(id=conversation, owner=owner)

    def _check_not_writing(self, owner: str, conversation: str) -> None:
        if self.writing(owner, conversation):
            raise UserError("An answer is being written in this conversation. Wait for it, or press Stop.", "busy")

    def draft_of(self, owner: str, conversation: str, question: str) -> Draft:
        """A question as it goes back into the box, to be edited."""
        found = _question(self.load(owner, conversation), question)
        return drafts.from_question(self.state.folder_of(owner, conversation), found)

    def undo(self, owner: str, conversation: str, head: str, answer_only: bool = False) -> Draft:
        """Removes the last question with its answers, and gives it back as a draft. Of a scan, that is its uploads."""
        draft, folder = Draft(), self.state.folder_of(owner, conversation)
        with self._locks.take(conversation):
            copy = self._copy(owner, conversation)
            question = _last_question(copy, head)
            last = copy.entry(head)
            undone = last if answer_only and not last.scan else question
            unused = copy.remove(undone)
            if last.scan:
                draft.files = drafts.from_files(folder, [f for f in last.scan.files if f.id in unused and not f.url])
            elif not answer_only:
                draft = drafts.from_question(folder, question)
            for file in draft.files:
                if not file.url:
                    file.path = self.state.uploads.offer(owner, file.path, file.name, conversation)
            with self._change(owner, conversation) as stored:
                stored.remove(undone)
        self.scans.end(conversation, unused)
        self.state.models.forget({*unused, conversation} if unused else ())
        if stored.entries:
            self.state.store(owner).attachments.remove(owner, conversation, unused)
        else:
            self.state.remove_derived(owner, conversation)
        return draft

    def show(self, owner: str, conversation: str, version: str) -> None:
        with self._locks.take(conversation), self._change(owner, conversation) as stored:
            stored.show(stored.entry(version).id)

    def toggle_pair(self, owner: str, conversation: str, version: str) -> None:
        with self._locks.take(conversation), self._change(owner, conversation) as stored:
            stored.toggle_pair(stored.entry(version))

    def choose(self, owner: str, conversation: str, choice: Choice) -> None:
        with self.state.store(owner).history.change(owner, conversation) as stored:
            if question := stored.last_question:
                question.choice = choice

    def set_clock(self, owner: str, conversation: str, target: str, clock: str) -> None:
        """Corrects the time of day of a video, or of a scan."""
        check_clock(clock)
        with self._locks.take(conversation):
            files = self._copy(owner, conversation).files()
            attacher = Attacher(self.state, owner, conversation)
            copies = attacher.copies_of(files[target], [*files.values()]) if target in files else []
            with self._change(owner, conversation) as stored:
                if target in files:
                    recordings.correct(stored, {target, *(copy.id for copy in copies)}, clock)
                else:
                    entry = stored.entry(target)
                    store = self.scans.store(owner, conversation, target)
                    store.save(recordings.correct_scan(entry, store.load().timeline, clock))

    def rename(self, owner: str, conversation: str, title: str) -> None:
        with self.state.store(owner).history.change(owner, conversation) as stored:
            stored.title = " ".join(title.split())[: 2 * TITLE_LENGTH] or stored.title

    def stop(self, owner: str, conversation: str) -> None:
        for writing in self._all_writing(owner, conversation):
            writing.stop()

    def delete(self, owner: str, conversation: str) -> None:
        store = self.state.store(owner)
        with contextlib.suppress(GoneError):
            with self._locks.take(conversation), store.history.change(owner, conversation) as stored:
                stored.entries = []
            for writing in self.answers.listed(conversation):
                writing.stop()
            self.scans.end(conversation)
            self.state.remove_derived(owner, conversation)

    def hand_over(self, old: str, new: str) -> None:
        """Gives one browser's conversations to another."""
        if not self.state.saved.lasts or old == new:
            return
        owners = {title.id: old for title in self.state.saved.history.titles(old)}
        user_data.hand_over(self.state.folder, owners, new)

    def keep_open(self, owner: str, conversation: str, seconds: float, tab: str = "") -> None:
        """A tab shows this conversation, and will say so again within so long. One that is not saved needs that."""
        self._shown_until[conversation, tab] = time.monotonic() + seconds
        if not self.state.store(owner).lasts:
            self._seen[conversation] = time.monotonic()
            for writing in self._all_writing(owner, conversation):
                writing.abandoned_at = self._last_shown(conversation)

    def _last_shown(self, conversation: str) -> float:
        """Until when some tab counts as showing a conversation."""
        return max((until for (shown, _), until in [*self._shown_until.items()] if shown == conversation), default=0.0)

    def leave(self, owner: str, conversation: str, tab: str = "") -> None:
        """A conversation that is not saved goes with the last tab that shows it."""
        for gone in (tab, ""):
            self._shown_until.pop((conversation, gone), None)
        if not self.state.store(owner).lasts and self._last_shown(conversation) < time.monotonic():
            self.delete(owner, conversation)

    def sweep(self) -> None:
        """Clears away old uploads, and unsaved conversations whose tab went without a word."""
        self.state.uploads.sweep()
        _drop_before(self._seen, time.monotonic() - EXPIRY_SECONDS)
        _drop_before(self._shown_until, time.monotonic())
        owners = self.state.unsaved.history.owners()
        for conversation, owner in owners.items():
            with self._locks.take(conversation):  # a new one is stored before it is first seen
                is_abandoned = conversation not in self._seen
            if is_abandoned:
                self.delete(owner, conversation)
        before = self.state.unsaved.attachments.scopes()
        self.state.unsaved.attachments.sweep(keep=owners)
        self.state.models.forget(before - self.state.unsaved.attachments.scopes())
        self.state.manager.cache.sweep()

    def expire(self, before: float) -> int:
        """Deletes the saved conversations that last changed before then, unless they are in use. Gives how many."""
        store, count = self.state.saved, 0
        for owner, conversation in store.history.unchanged_since(before):
            # One that is damaged must not shield the rest.
            with self._locks.take(conversation), contextlib.suppress(GoneError, ValueError):
                is_shown = self._last_shown(conversation) > time.monotonic()
                is_in_use = is_shown or self.writing(owner, conversation) or self.scans.listed(conversation)
                if not is_in_use and (store.history.updated(owner, conversation) or before) < before:
                    with store.history.change(owner, conversation) as stored:
                        stored.entries = []
                    self.state.remove_derived(owner, conversation)
                    count += 1
        return count

    def close(self) -> None:
        self.prefetches.expire(0)
        self.scans.close()
        self.searches.close()
        self.tasks.close()
        self.answers.close()


def _drop_before(times: dict[Any, float], moment: float) -> None:
    for key in list(times):
        if times.get(key, moment) < moment:
            times.pop(key, None)


def _question(stored: Conversation, entry_id: str) -> Entry:
    if (entry := stored.entry(entry_id)).role != "user":
        raise stale()
    return entry


def _last_question(stored: Conversation, head: str) -> Entry:
    """`head` is the last message that the tab shows."""
    if head != stored.head or not (question := stored.last_question):
        raise stale()
    return question


def _whole(state: AppState, stored: Conversation, video: File) -> File:
    """All of an attached video, whatever its question chose of it, with any corrected time of day."""
    clock = drafts.from_file(state.folder_of(stored.owner, stored.id), video).selection.clock
    return video.model_copy(update={"selection": Selection(clock=clock)})
