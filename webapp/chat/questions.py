"""Makes a question from a draft, and a model's messages from a conversation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from models.conversation import Attachment, Message, Request
from models.errors import UserError
from models.media.footage.time_range import TimeRange
from models.notes import Note
from models.selection import Selection
from models.serving.prepare import Contents, Inspect, prepare
from webapp.media import drafts, recordings
from webapp.media.attachments import Attacher
from webapp.media.drafts import Draft, DraftFile, RangeFields
from webapp.scans import context
from webapp.scans.scans import Scans, scan_in
from webapp.store.conversation import Conversation, Entry, File


def _videos(entry: Entry) -> list[File]:
    return [file for file in entry.files if file.kind == "video"]


def _documents(entry: Entry) -> list[File]:
    return [file for file in entry.files if file.pages]


def from_draft(
    scans: Scans, attacher: Attacher, stored: Conversation, earlier: Sequence[Entry], draft: Draft
) -> tuple[Entry, list[DraftFile], list[DraftFile]]:
    """The question, the draft's files that became its own, and the draft's subtitles."""
    draft = with_scanned_files(scans, stored, earlier, draft)
    attacher.check_count(draft.files)
    drafted, subtitles = drafts.split_subtitles(draft.files)
    files = attacher.describe(drafted, [attacher.open(*numbered) for numbered in enumerate(drafted)])
    question = Entry(role="user", text=draft.text, files=files)
    apply_range(question, earlier, draft.range)
    question.range_notes = [*draft.notes, *(question.range_notes or [])] or None
    return question, drafted, subtitles


def with_scanned_files(scans: Scans, stored: Conversation, earlier: Sequence[Entry], draft: Draft) -> Draft:
    """After a scan, a time range with no file is a segment of the scan's timeline."""
    latest = next((entry for entry in reversed(earlier) if entry.scan or _videos(entry) or _documents(entry)), None)
    if draft.files or not (draft.range.start or draft.range.end) or not (latest and latest.scan):
        return draft
    found = segment(scans, stored, latest, draft.range.times)
    return found.model_copy(update={"text": draft.text, "range": RangeFields(pages=draft.range.pages)})


def segment(scans: Scans, stored: Conversation, scan: Entry, times: TimeRange) -> Draft:
    timeline = scans.snapshot(stored.owner, stored.id, scan.id).timeline
    return drafts.from_segment(scans.state.folder_of(stored.owner, stored.id), scan_in(scan), timeline, times)


def apply_range(question: Entry, earlier: Sequence[Entry], typed: RangeFields) -> None:
    """Stores in a question what its range and pages choose: in its own files, or in its focus on earlier ones."""
    path = [*earlier, question]
    latest = next((entry for entry in reversed(path) if _videos(entry) or _documents(entry)), None)
    if (typed.start or typed.end) and not typed.pages and latest and not _videos(latest):
        typed = typed.as_pages()
    unopened = [[Attachment(Path(), file.name, file.selection) for file in entry.files] for entry in path]
    request = Request(tuple(Message("user", tuple(files)) for files in unopened))
    prepared = prepare(request, _as_stored(path), Selection(pages=drafts.checked_pages(typed.pages)), typed.times)
    if typed.times:
        question.time_range = (typed.times.start, typed.times.end)
        question.range_notes = list(prepared.request.notes) or None
    files = [file for entry in path for file in entry.files]
    focus = []
    for number in prepared.chosen:
        selection = prepared.request.attachments[number].selection
        if number >= len(files) - len(question.files):
            files[number].selection = selection
        else:
            focus.append(files[number].model_copy(update={"selection": selection}))
    kinds = {file.kind for file in focus}
    question.focus = [file for file in question.focus if file.kind not in kinds] + focus


def _as_stored(path: Sequence[Entry]) -> Inspect:
    """What a message's files hold was stored when they were attached, so none is opened again."""

    def inspect(place: int, _: list[Attachment]) -> Contents:
        files = path[place].files
        return Contents(recordings.of(files), [index for index, file in enumerate(files) if file.pages])

    return inspect


def scan_frames(scans: Scans, stored: Conversation, question: Entry) -> list[File]:
    """Chooses a scan's frames for a question that follows it and has no files of its own."""
    path, manager = stored.path(question.id), scans.state.manager
    latest = next((entry for entry in reversed(path) if entry.scan or entry.files), None)
    if not (latest and latest.scan) or question.focus:
        return []
    backend = manager.backend
    most = context.MOST_FRAMES_ON_CPU if backend and backend.plan and backend.plan.on_cpu else context.MOST_FRAMES
    count = min(most, manager.settings.max_attachments - sum(len(entry.files) for entry in path))
    timeline = scans.snapshot(stored.owner, stored.id, latest.id).in_order()
    chosen = context.choose_frames(timeline, latest.scan, question.text, max(count, 0))
    return [file for file in chosen if _is_there(scans, stored, file)]


def _is_there(scans: Scans, stored: Conversation, file: File) -> bool:
    try:
        return scans.state.locate(stored.owner, stored.id, file).is_file()
    except UserError:
        return False


def messages(
    scans: Scans, stored: Conversation, question: Entry, of_scan: list[File]
) -> tuple[tuple[Message[Attachment], ...], list[Note]]:
    """Gives the messages, and the notes that say what the model is not told.

    Of a scan the model gets text, and the frames `of_scan`.
    """
    state = scans.state
    path = stored.path(question.id)
    focus = {file.id: file for file in question.focus}
    replaced = _replaced_by_parts(scans, stored, path)
    notes = list(question.range_notes or [])

    def attachments(entry: Entry) -> Iterator[Attachment]:
        for file in entry.files:
            attachment = state.attachment(stored.owner, stored.id, focus.get(file.id, file))
            yield attachment.select(omitted=True) if file.id in replaced else attachment
        for file in of_scan if entry.id == question.id else ():
            attachment = state.attachment(stored.owner, stored.id, file)
            yield replace(attachment, caption=context.frame_caption(file), is_optional=True)

    def text(entry: Entry) -> str:
        if not entry.scan:
            return entry.text
        tokens = int(state.manager.context * context.SHARE / sum(bool(one.scan) for one in path))
        timeline = scans.snapshot(stored.owner, stored.id, entry.id).in_order()
        summary, lacking = context.as_context(timeline, entry.scan, question.text, tokens)
        notes.extend(note for note in lacking if note not in notes)
        return summary

    request = Request(tuple(Message(one.role, (*attachments(one), text(one))) for one in path))
    prepared = prepare(request, _as_stored(path), reports_times=True).request
    return prepared.messages, [*prepared.notes, *notes]


def _replaced_by_parts(scans: Scans, stored: Conversation, path: list[Entry]) -> set[str]:
    """A question about a range or pages of an earlier file is about those alone, so the earlier one is left out."""
    attacher = Attacher(scans.state, stored.owner, stored.id)
    earlier = [one for entry in path[:-1] for one in entry.files]
    parts = [file for file in path[-1].files if file.selection.has_range or file.selection.pages]
    return {copy.id for part in parts for copy in attacher.copies_of(part, earlier)}
