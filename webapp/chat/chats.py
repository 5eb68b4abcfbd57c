"""Everything that can be done to a conversation. Each action is one transaction on what is stored."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from models.conversation import Attachment, Message, Request
from models.errors import UserError
from models.media.footage.recordings import check_clock
from models.settings import Generation
from models.tasks.scan.timeline import ScanOptions, Timeline
from models.utils.i18n import Text
from webapp.auth import user_data
from webapp.chat.job import AnswerJob
from webapp.media import drafts, picker, recordings, sidecars
from webapp.media.drafts import Draft, DraftFile, Span
from webapp.scans import context
from webapp.scans.scans import Scans, scan_in
from webapp.state import AppState
from webapp.store.conversation import TITLE_LENGTH, Conversation, Entry, File, StoredScan, new_id, stale
from webapp.store.files import EXPIRY_SECONDS, not_yours
from webapp.store.history import GoneError

CLOSING_SECONDS = 5
FIRST_LOOK_SECONDS = 30  # within which a tab that asked comes to watch


class Chats:
    def __init__(self, state: AppState) -> None:
        self.state, self.scans = state, Scans(state)
        self._writing: dict[tuple[str, str], AnswerJob] = {}  # by owner and conversation
        self._seen: dict[str, float] = {}  # when each unsaved conversation was last on show
        self._shown_until: dict[str, float] = {}  # of any conversation, by the word of its tab
        self._lock = threading.Lock()  # makes an action and the start of its answer one step

    def writing(self, owner: str, conversation: str) -> AnswerJob | None:
        return self._writing.get((owner, conversation))

    def send(
        self, owner: str, conversation: str, draft: Draft, generation: Generation, replaces: str = ""
    ) -> AnswerJob:
        """With no `conversation` it begins one. A question that `replaces` another is a new version of it."""
        if not draft.text.strip() and not draft.files:
            raise UserError("The prompt is empty. Ask something, or attach a file.")
        draft = self._with_scanned_files(owner, conversation, draft, replaces)
        self.check_count(draft.files)
        is_new, conversation = not conversation, conversation or new_id()
        with self._keeping(owner, conversation, draft) as files:

            def ask(stored: Conversation) -> Entry:
                parent = _question(stored, replaces).parent if replaces else stored.head
                question = Entry(parent=parent, role="user", text=draft.text, files=files)
                stored.add(_in_range(self.state, stored, question, draft.span))
                question.range_notes = [*draft.notes, *(question.range_notes or [])] or None
                return question

            writing = self._answer(owner, conversation, ask, generation, is_new)
        self.state.uploads.discard(owner, [file.path for file in draft.files])
        return writing

    def check_count(self, files: list[DraftFile]) -> None:
        if (count := len(files)) > (most := self.state.manager.settings.max_attachments):
            raise UserError(
                "The conversation has {count} attachments, and --max-attachments is {most}.", count=count, most=most
            )

    def _with_scanned_files(self, owner: str, conversation: str, draft: Draft, replaces: str) -> Draft:
        """After a scan, a time range with no file is a stretch of the scan's timeline."""
        stored = self.state.store(owner).history.load(owner, conversation) if draft.span and not draft.files else None
        if stored is None:
            return draft
        earlier = stored.path(_question(stored, replaces).parent if replaces else None)
        latest = next((entry for entry in reversed(earlier) if entry.scan or _ranged(entry, draft.span)), None)
        return (
            self._stretch(stored, latest, draft.span, draft.text)
            if latest and latest.scan and not draft.span.pages
            else draft
        )

    def stretch(self, owner: str, conversation: str, scan: str, span: Span) -> Draft:
        """The draft that asks about a stretch of a scan."""
        stored = self.load(owner, conversation)
        return self._stretch(stored, stored.entry(scan), span)

    def _stretch(self, stored: Conversation, scan: Entry, span: Span, text: str = "") -> Draft:
        timeline = self.scans.snapshot(stored.owner, stored.id, scan.id).timeline
        return drafts.from_stretch(self.state.folder_of(stored.owner, stored.id), scan_in(scan), timeline, span, text)

    def scan(
        self, owner: str, conversation: str, draft: Draft, attached: str, options: ScanOptions, generation: Generation
    ) -> tuple[str, str]:
        """Scans a draft's files and folders, or else the video that is `attached` to the conversation already.

        Returns the ids of the conversation and of the scan. Questions may be asked while it runs.
        """
        picker.check_count(len(draft.files))
        picked = picker.videos(self.state.media, [file.url for file in draft.files if file.url])
        uploads = [DraftFile(path=file.path, name=file.name, clock=file.clock) for file in draft.files if not file.url]
        recordings.keep_clocks(picked, draft.files)
        is_new, conversation = not conversation, conversation or new_id()
        with self._keeping(owner, conversation, Draft(files=uploads)) as kept, self._lock:
            with self._change(owner, conversation, is_new) as stored:
                files = [*kept, *picked, *filter(None, [stored.files().get(attached)])]
                if not files:
                    raise UserError("There is no video to scan in what was chosen.")
                if still := next((file for file in files if file.kind != "video"), None):
                    raise picker.not_a_video(still.name)
                asked = StoredScan(
                    files=files, options=options, generation=generation, given=[*generation.model_fields_set]
                )
                stored.add(Entry(parent=stored.head, role="user", text=draft.text))
                stored.add(entry := Entry(parent=stored.head, role="assistant", text="", scan=asked))
                self.state.folder_of(owner, conversation).mkdir(parents=True, exist_ok=True)
                self.scans.store(owner, conversation, entry.id).save(Timeline(find=options.find))
            self.keep_open(owner, conversation, FIRST_LOOK_SECONDS)
            self.scans.start(owner, conversation, entry.id, asked)
        self.state.uploads.discard(owner, [file.path for file in uploads])
        return conversation, entry.id

    def retry(self, owner: str, conversation: str, head: str, span: Span, generation: Generation) -> AnswerJob:
        """Another version of the last answer. With a time range, the question gets another version too."""

        def ask(stored: Conversation) -> Entry:
            question = _last_question(stored, head)
            if stored.entry(head).scan:
                raise stale()
            if span:
                question = question.model_copy(update={"id": new_id()}, deep=True)
                stored.add(_in_range(self.state, stored, question, span))
            return question

        return self._answer(owner, conversation, ask, generation)

    def _answer(
        self,
        owner: str,
        conversation: str,
        ask: Callable[[Conversation], Entry],
        generation: Generation,
        is_new: bool = False,
    ) -> AnswerJob:
        with self._lock:
            with self._change(owner, conversation, is_new) as stored:
                question = ask(stored)
                messages, notes = self._messages(stored, question)
                request = Request(messages, generation, sender=self.state.access.sender(owner, conversation))
                self.state.manager.check(request)
            files = [file.id for entry in stored.path(question.id) for file in entry.files]
            answer = self.state.manager.submit(request)
            writing = AnswerJob(self.state, owner, conversation, question.id, answer, files, notes)
            self._writing[owner, conversation] = writing
            self.keep_open(owner, conversation, FIRST_LOOK_SECONDS)
            writing.start(on_end=lambda: self._writing.pop((owner, conversation)))
        return writing

    def _messages(self, stored: Conversation, question: Entry) -> tuple[tuple[Message[Attachment], ...], list[Text]]:
        """With the notes that say what the model is not told. Of a scan it gets text, and none of the files."""
        path, notes = stored.path(question.id), recordings.notes(question)
        focus = {file.id: file for file in question.focus}

        def attachment(file: File, caption: str) -> Attachment:
            content = self.state.locate(stored.owner, stored.id, file)
            whole = Attachment(content, file.name, file.start, file.end, pages=file.page_range or "")
            return replace(whole, crop=file.crop, time=file.time, caption=caption, omitted=bool(file.omitted))

        def attachments(entry: Entry) -> Iterator[Attachment]:
            files = [focus.get(file.id, file) for file in entry.files]
            return map(attachment, files, recordings.captions(files))

        def text(entry: Entry) -> str:
            if not entry.scan:
                return entry.text
            tokens = int(self.state.manager.context * context.SHARE / sum(bool(one.scan) for one in path))
            timeline = self.scans.snapshot(stored.owner, stored.id, entry.id).in_order()
            told, lacking = context.as_context(timeline, entry.scan, question.text, tokens)
            notes.extend(note for note in lacking if note not in notes)
            return told

        return tuple(Message(one.role, (*attachments(one), text(one))) for one in path), notes

    @contextlib.contextmanager
    def _keeping(self, owner: str, conversation: str, draft: Draft) -> Iterator[list[File]]:
        """Makes a draft's files attachments, and takes that back if the block fails."""
        attachments = self.state.store(owner).attachments
        files, subtitles = sidecars.split(draft.files)
        given = [file.as_attachment(self.content(owner, file)) for file in files]
        described = recordings.describe(self.state.loader, given, [file.clock for file in files], draft.span)
        try:
            for source, (kept, preview) in zip(files, described, strict=True):
                kept.url = source.url or None
                attachments.keep(owner, conversation, kept.id, None if source.url else source.path, preview)
            uploaded = {file.name: self.content(owner, file) for file in subtitles}
            for name, path in sidecars.pair([kept for kept, _ in described], uploaded).items():
                attachments.keep_beside(owner, conversation, name, path)
            yield [kept for kept, _ in described]
        except BaseException:
            if described:
                attachments.remove(owner, conversation, {kept.id for kept, _ in described})
            raise

    def content(self, owner: str, file: DraftFile) -> Path:
        if file.url:
            return self.state.media.find(file.url, file.name)
        is_own = self.state.uploads.owns(owner, file.path) or self.state.store(owner).attachments.owns(owner, file.path)
        if not is_own or not file.path.is_file():
            raise not_yours()
        return file.path

    def load(self, owner: str, conversation: str) -> Conversation:
        if (stored := self.state.store(owner).history.load(owner, conversation)) is None:
            raise stale()
        return stored

    def _change(
        self, owner: str, conversation: str, is_new: bool = False
    ) -> contextlib.AbstractContextManager[Conversation]:
        if self.writing(owner, conversation):
            raise UserError("An answer is being written in this conversation. Wait for it, or press Stop.", "busy")
        return self.state.store(owner).history.change(owner, conversation, is_new)

    def draft_of(self, owner: str, conversation: str, question: str) -> Draft:
        """A question as it goes back into the box, to be edited."""
        found = _question(self.load(owner, conversation), question)
        return drafts.from_question(self.state.folder_of(owner, conversation), found)

    def undo(self, owner: str, conversation: str, head: str, answer_only: bool = False) -> Draft:
        """Removes the last question with its answers, and gives it back as a draft. Of a scan, that is its uploads."""
        draft, folder = Draft(), self.state.folder_of(owner, conversation)
        with self._lock, self._change(owner, conversation) as stored:
            question, last = _last_question(stored, head), stored.entry(head)
            unused = stored.remove(last if answer_only and not last.scan else question)
            if last.scan:
                draft = drafts.from_files(folder, [one for one in last.scan.files if one.id in unused and not one.url])
            elif not answer_only:
                draft = drafts.from_question(folder, question)
            for file in draft.files:
                if not file.url:
                    file.path = self.state.uploads.offer(owner, file.path, file.name)
        self.scans.end(owner, conversation, unused)
        self.state.manager.forget({*unused, conversation} if unused or not stored.entries else ())
        self.state.store(owner).attachments.remove(owner, conversation, unused)
        return draft

    def show(self, owner: str, conversation: str, version: str) -> None:
        with self._lock, self._change(owner, conversation) as stored:
            stored.show(stored.entry(version).id)

    def set_clock(self, owner: str, conversation: str, target: str, clock: str) -> None:
        """Corrects the time of day of a video, or of a scan."""
        check_clock(clock)
        with self._lock, self._change(owner, conversation) as stored:
            if target in stored.files():
                return recordings.correct(stored, target, clock)
            entry, store = stored.entry(target), self.scans.store(owner, conversation, target)
            return store.save(recordings.correct_scan(entry, store.load().timeline, clock))

    def rename(self, owner: str, conversation: str, title: str) -> None:
        with self.state.store(owner).history.change(owner, conversation) as stored:
            stored.title = " ".join(title.split())[: 2 * TITLE_LENGTH] or stored.title

    def stop(self, owner: str, conversation: str) -> None:
        if writing := self.writing(owner, conversation):
            writing.stop()

    def delete(self, owner: str, conversation: str) -> None:
        store = self.state.store(owner)
        with contextlib.suppress(GoneError):
            with self._lock, store.history.change(owner, conversation) as stored:
                stored.entries = []
            self.stop(owner, conversation)
            self.scans.end(owner, conversation)
            self.state.remove_derived(owner, conversation)

    def hand_over(self, old: str, new: str) -> None:
        """Gives one browser's conversations to another."""
        if not self.state.saved.lasts or old == new:
            return
        with self._lock:
            owners = {conversation: old for conversation, _ in self.state.saved.history.titles(old)}
            for conversation in owners:
                self.scans.end(old, conversation)
            user_data.hand_over(self.state.folder, owners, new)
            self.scans.resume_interrupted()

    def keep_open(self, owner: str, conversation: str, seconds: float) -> None:
        """A tab shows this conversation, and will say so again within so long. One that is not saved needs that."""
        self._shown_until[conversation] = time.monotonic() + seconds
        if not self.state.store(owner).lasts:
            self._seen[conversation] = time.monotonic()
            if writing := self.writing(owner, conversation):
                writing.abandoned_at = time.monotonic() + seconds

    def leave(self, owner: str, conversation: str) -> None:
        if not self.state.store(owner).lasts:
            self.delete(owner, conversation)

    def sweep(self) -> None:
        """Clears away old uploads, and unsaved conversations whose tab went without a word."""
        self.state.uploads.sweep()
        with self._lock:
            self._seen = {id_: at for id_, at in list(self._seen.items()) if time.monotonic() - at < EXPIRY_SECONDS}
            self._shown_until = {id_: end for id_, end in list(self._shown_until.items()) if end > time.monotonic()}
            owners = self.state.unsaved.history.owners()
        for conversation, owner in owners.items():
            if conversation not in self._seen:
                self.delete(owner, conversation)
        before = self.state.unsaved.attachments.scopes()
        self.state.unsaved.attachments.sweep(keep=owners)
        self.state.manager.forget(before - self.state.unsaved.attachments.scopes())
        self.state.manager.cache.sweep()
        with self._lock:  # those of conversations that `users claim` has moved while they ran
            self.scans.resume_interrupted()

    def expire(self, before: float) -> int:
        """Deletes the saved conversations that last changed before then, unless they are in use. Gives how many."""
        store, count = self.state.saved, 0
        for owner, conversation in store.history.unchanged_since(before):
            with self._lock, contextlib.suppress(GoneError, ValueError):  # one that is damaged must not shield the rest
                is_shown = self._shown_until.get(conversation, 0) > time.monotonic()
                is_in_use = is_shown or self.writing(owner, conversation) or self.scans.any_in(owner, conversation)
                if not is_in_use and (store.history.updated(owner, conversation) or before) < before:
                    with store.history.change(owner, conversation) as stored:
                        stored.entries = []
                    self.state.remove_derived(owner, conversation)
                    count += 1
        return count

    def close(self) -> None:
        self.scans.close()
        for writing in list(self._writing.values()):
            writing.close(CLOSING_SECONDS)


def _question(stored: Conversation, entry_id: str) -> Entry:
    if (entry := stored.entry(entry_id)).role != "user":
        raise stale()
    return entry


def _last_question(stored: Conversation, head: str) -> Entry:
    """`head` is the last message that the tab shows."""
    if head != stored.head:
        raise stale()
    return next(entry for entry in reversed(stored.path()) if entry.role == "user")


def _ranged(entry: Entry, span: Span) -> list[File]:
    """The files of a message that a range is for: its videos, or else its documents."""
    videos = [file for file in entry.files if file.kind == "video" and not span.pages]
    return videos or [file for file in entry.files if file.pages]


def _in_range(state: AppState, stored: Conversation, question: Entry, span: Span) -> Entry:
    """A range is for the question's own videos or documents, or else for those that were attached last."""
    if not span:
        return question
    for entry in reversed([*stored.path(question.parent), question]):
        if files := _ranged(entry, span):
            if entry is not question:
                files = question.focus = [file.model_copy() for file in files]
            if files[0].kind == "video":
                recordings.set_range(state, stored, question, files, span)
            for file in (file for file in files if file.pages):
                file.page_range = span.page_range()
            return question
    if span.pages:
        raise UserError(
            "'{text}' is not a time such as 90 or 1:30, and there is no PDF to take pages of.", text=span.pages
        )
    raise UserError("A time range needs a video. Attach one, or empty From and To.")
