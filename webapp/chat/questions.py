"""Makes a question from a draft, and a model's messages from a conversation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from models.conversation import Attachment, Message, Request
from models.media.footage.time_range import TimeRange
from models.notes import Note
from models.selection import Selection
from models.serving.prepare import Contents, Inspect, prepare
from webapp.chat.choosing import Chooser, is_document, is_footage
from webapp.media import drafts, recordings
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft, DraftFile
from webapp.scans import context
from webapp.scans.scans import Scans, scan_in
from webapp.store.conversation import Conversation, Entry, File


@dataclass(frozen=True)
class Question:
    """A draft as it would be sent. Nothing of it is stored yet."""

    chooser: Chooser
    drafted: list[DraftFile]  # one for each of the entry's files: those of the box, and then any parts of a scan
    subtitles: list[DraftFile]

    @property
    def entry(self) -> Entry:
        return self.chooser.question


def from_draft(scans: Scans, stored: Conversation, earlier: Sequence[Entry], draft: Draft) -> Question:
    """Opens a draft's files, and applies its range and pages to them or to the earlier files that they are for."""
    attacher = Attacher(scans.state, stored.owner, stored.id)
    attacher.check_count(draft.files)
    drafted, subtitles = drafts.split_subtitles(draft.files)
    files = attacher.describe(drafted, [attacher.open(*numbered) for numbered in enumerate(drafted)])
    entry = Entry(role="user", text=draft.text, files=files, parent=earlier[-1].id if earlier else "")
    chooser = Chooser(scans, stored, [*earlier, entry])
    typed = draft.range
    footage = chooser.latest(is_footage)
    documents = chooser.latest(is_document)
    if documents and typed.may_be_pages and chooser.latest(is_footage, is_document) is not footage:
        typed = typed.as_pages()
    if typed.pages:
        _choose(chooser, documents, Selection(pages=drafts.checked_pages(typed.pages)), TimeRange())
    if typed.times and footage and footage.scan:
        found = segment(scans, stored, footage, typed.times)
        entry.files += attacher.describe(found.files, [attacher.open(*one) for one in enumerate(found.files)])
        entry.range_notes = found.notes or None
        drafted += found.files
    elif typed.times:
        entry.range_notes = _choose(chooser, footage, Selection(), typed.times) or None
        entry.time_range = (typed.times.start, typed.times.end)
    return Question(chooser, drafted, subtitles)


def segment(scans: Scans, stored: Conversation, scan: Entry, times: TimeRange) -> Draft:
    timeline = scans.snapshot(stored.owner, stored.id, scan.id).timeline
    return drafts.from_segment(scans.state.folder_of(stored.owner, stored.id), scan_in(scan), timeline, times)


def choose_in(files: list[File], selection: Selection, times: TimeRange) -> tuple[dict[int, Selection], list[Note]]:
    """Gives what pages or a range choose of one message's files, by their places, and the notes on that."""
    unopened = tuple(Attachment(Path(), file.name, file.selection) for file in files)
    prepared = prepare(Request((Message("user", unopened),)), _as_stored([files]), selection, times)
    attachments = prepared.request.attachments
    return {number: attachments[number].selection for number in prepared.chosen}, list(prepared.request.notes)


def _choose(chooser: Chooser, source: Entry | None, selection: Selection, times: TimeRange) -> list[Note]:
    """Puts a choice among the files of `source` into the question's own files where it has them, or else its focus."""
    question = chooser.question
    files = source.files if source else []
    selections, notes = choose_in(files, selection, times)
    for number, chosen in selections.items():
        file = files[number]
        if source is question:
            file.selection = chosen
            continue
        in_the_box = [one for one in chooser.attacher.copies_of(file, question.files) if one.kind == file.kind]
        for part in in_the_box:
            end = chosen.end or part.duration or None  # so that it stays a part, even if all of it is in the range
            part.select(start=chosen.start, end=end, pages=chosen.pages, omitted=chosen.omitted)
        if not in_the_box:
            question.focus.append(file.model_copy(update={"selection": chosen}))
    return notes


def _as_stored(by_message: Sequence[list[File]]) -> Inspect:
    """What a message's files hold was stored when they were attached, so none is opened again."""

    def inspect(place: int, _: list[Attachment]) -> Contents:
        files = by_message[place]
        return Contents(recordings.of(files), [index for index, file in enumerate(files) if file.pages])

    return inspect


def messages(chooser: Chooser, extras: list[File]) -> tuple[tuple[Message[Attachment], ...], list[Note]]:
    """Gives the messages, and the notes that say what the model is not told. Of a scan, the model gets text."""
    scans, stored, path, question = chooser.scans, chooser.stored, chooser.path, chooser.question
    state = scans.state
    notes = list(question.range_notes or [])

    def attachments(entry: Entry, files: list[File]) -> Iterator[Attachment]:
        for file in files:
            yield state.attachment(stored.owner, stored.id, file)
        for file in extras if entry is question else ():
            attachment = state.attachment(stored.owner, stored.id, file)
            yield replace(attachment, caption="" if file.pages else context.frame_caption(file), is_optional=True)

    def text(entry: Entry) -> str:
        if not entry.scan:
            return entry.text
        tokens = int(state.manager.context * context.SHARE / sum(bool(one.scan) for one in path))
        timeline = scans.snapshot(stored.owner, stored.id, entry.id).in_order()
        summary, lacking = context.as_context(timeline, entry.scan, question.text, tokens)
        notes.extend(note for note in lacking if note not in notes)
        return summary

    in_force = chooser.in_force()
    pairs = zip(path, in_force, strict=True)
    request = Request(tuple(Message(entry.role, (*attachments(entry, files), text(entry))) for entry, files in pairs))
    prepared = prepare(request, _as_stored(in_force), reports_times=True).request
    return prepared.messages, [*prepared.notes, *notes]
