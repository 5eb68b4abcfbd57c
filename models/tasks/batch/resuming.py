"""Decides which of the stored rows still answer a batch's items: the same question, about the same files, by one model.

Earlier releases wrote these digests into their rows, so a change to any of them has users' rows asked for again.
"""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ...conversation import Request
from ...errors import UserError
from ...media.kinds import PICTURE_ENDINGS
from ...notes import Note, Text, listed, option_name
from ...selection import Selection
from ...settings import Settings
from ...speech.files import is_subtitles, named_for
from ..sources import Sources
from .captions import Captions
from .importing import lacked_pages, was_cut_off
from .item import Item, Row, as_partial, fingerprint_of, id_key, is_answer, key_of
from .output import Output
from .question import changed_fields
from .store import StoredRow

# These may change between runs, with a note: that is how a user gets failed rows to succeed.
ADJUSTABLE = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed"),
    *("thinking", "reasoning_effort", "max_new_tokens", "max_frames", "fps", "max_pixels", "sampling", "speech"),
}
FLAG_NAMES = {"start": "from", "end": "to"}


class Resumption:
    """Links each item to the row that still answers it. Nothing is written before `write`."""

    def __init__(
        self, output: Output, template: Request, settings: Settings, each_page: bool, sources: Sources
    ) -> None:
        self.files = FileFingerprints(sources)
        self.models: set[str] = set()  # the fingerprints of those that made the linked rows
        self._output = output
        self._store = output.store
        self._template = template
        self._settings = settings
        self._flags = _flags(template, settings, each_page)
        self._starts_again = False
        fixed = {name: value for name, value in self._flags.items() if name not in {*ADJUSTABLE, "revision"}}
        self.question = _short_hash(json.dumps(fixed, sort_keys=True).encode())
        self._name_model("")

    def match(self) -> list[Note]:
        """Links the rows whose files are unchanged, and returns the notes."""
        questions: set[str | None] = set()
        outdated = 0
        for stored in self._store.unlinked_rows():
            if not is_answer(stored.row):
                continue
            fingerprint = fingerprint_of(stored.row)
            questions.add(fingerprint.get("question"))
            if not (place := self._store.pending_place(key_of(stored.row))):
                continue
            item = self._store.item(place)
            if was_cut_off(stored.row) or not self.files.are_current(item, fingerprint, self._output.written_at):
                outdated += 1
                continue
            self._store.link(place, stored.number)
            self._complete(item, stored)
            if "model" in fingerprint:
                self.models.add(fingerprint["model"])
        notes = self._compare_flags(questions) if questions else []
        if outdated:
            note = Note(
                "Rows whose files have changed, or that the time limit cut off, are asked for again: {count:,}.",
                "asked_again",
                count=outdated,
            )
            notes.append(note)
        return notes

    def _complete(self, item: Item, stored: StoredRow) -> None:
        """A row is graded again. One that was written without its item's labels or its answer's columns gains them."""
        grade = item.grade(stored.row)
        if grade and item.choices:
            grade["expected"] = item.labels["expected"]
        graded = self._output.regrade(stored, grade)
        row = graded.row | {name: value for name, value in item.labels.items() if stored.row.get(name, "") == ""}
        if lacked_pages(row):
            row = as_partial(row)
        schema = item.schema(self._template)
        if row != stored.row or graded.cells != stored.cells or schema is not None:
            self._output.put(row, schema, graded)

    def follow_model(self, name: str, fingerprint: str) -> list[Note]:
        """Unlinks the rows of any other model than the one that is loaded, and returns the notes."""
        self._name_model(name)
        if self._store.count_done():
            self._compare_flags(set())  # only now is a default model known
        count = 0
        for place, _ in self._store.items(is_done=True) if self.models - {fingerprint} else ():
            if fingerprint_of(self._store.row_at(place) or {}).get("model", fingerprint) != fingerprint:
                self._store.link(place, None)
                count += 1
        note = Note(
            "The model's weights or precision have changed, so {count:,} rows are asked for again.",
            "asked_again",
            count=count,
        )
        return [note] if count else []

    def _name_model(self, default: str) -> None:
        if name := self._settings.model or default:
            is_folder = os.path.isdir(name) and not self._settings.is_remote
            self._flags["model"] = os.path.realpath(name) if is_folder else name

    def _compare_flags(self, questions: set[str | None]) -> list[Note]:
        """Refuses to mix the answers to two questions in one output, and returns the notes on lesser differences."""
        name = self._output.name
        before = self._output.flags
        changed = [flag for flag in before | self._flags if before and before.get(flag) != self._flags.get(flag)]
        # The model's fingerprint tells about these.
        ignored = {"quantize", "dtype"} if "model" in self._flags else {"quantize", "dtype", "model"}
        changed = [flag for flag in changed if flag not in ignored]
        fixed = [flag for flag in changed if flag not in ADJUSTABLE]
        is_other_question = bool(questions - {None, self.question})
        if self._output.overwrite and (fixed or is_other_question):
            self._starts_again = True
            for place, _ in self._store.items(is_done=True):
                self._store.link(place, None)
            return []
        if fixed:
            raise UserError(
                "The answers in '{name}' were made with another {flag} ({before}). Give another {@output}, or start "
                "again with {@overwrite}.",
                name=name,
                flag=option_name(FLAG_NAMES.get(fixed[0], fixed[0])),
                before=repr(before[fixed[0]])[:200] if fixed[0] in before else Text("none"),
            )
        if is_other_question:
            raise UserError(
                "The rows in '{name}' answer another question. Give another {@output}, or start again with "
                "{@overwrite}.",
                name=name,
            )
        if changed:
            flags = listed(map(option_name, changed))
            return [Note("Rows that were there already were made with another {flag}.", "other_options", flag=flags)]
        if not before and None in questions:
            unknown = "question_unknown"
            return [Note("It is not known what the rows in '{name}' were asked. They are kept.", unknown, name=name)]
        return []

    def write(self, lists: set[str], captions: Captions | None) -> int:
        """Writes the output without the rows that no longer hold, and returns how many failed ones stay.

        `lists` has the origins of this run's items.
        """
        failed = 0
        for stored in self._store.unlinked_rows():
            place = self._store.pending_place(key_of(stored.row))
            if place and captions and is_answer(stored.row):
                captions.withdraw(self._store.item(place), str(stored.row["text"]))
            if place or self._starts_again or self._is_obsolete(stored.row, lists):
                self._output.drop(stored)
            elif stored.row.get("error"):
                failed += 1
        if self._starts_again:
            self._output.reset_columns()
        self._output.write()
        if not self._store.count_done():
            self._output.record_flags(self._flags)
        return failed

    def _is_obsolete(self, row: Row, lists: set[str]) -> bool:
        """Whether a row without an item is for one that was edited, or is a failure that no run would try again."""
        if fingerprint_of(row).get("list") in lists or self._store.has_item(id_key(row)):
            return True
        is_gone = bool(row["file"]) and not os.path.lexists(row["file"])
        return bool(row.get("error")) and (is_gone or self._store.has_item(key_of(row)))


class FileFingerprints:
    """A video counts together with the subtitles beside it. Content that has no file is part of its item's key."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._subtitles_in = functools.lru_cache(256)(lambda folder: [*filter(is_subtitles, os.listdir(folder))])
        self._content = functools.lru_cache(256)(lambda paths, _: _content(paths))  # for many questions about one file

    def of(self, item: Item) -> dict[str, str]:
        try:
            paths = self._paths(item)
            status = _status(paths)
            return {"status": status, "content": self._content(paths, status)}
        except OSError:  # whoever opens it for the model says why
            return {}

    def are_current(self, item: Item, before: dict[str, str], written_at: float) -> bool:
        """A file is read only if its size or its times have changed. A row whose file has gone stays as it is."""
        try:
            paths = self._paths(item)
            if not before:
                return all(path.stat().st_mtime <= written_at for path in paths)
            status = _status(paths)
            return before.get("status") == status or before.get("content") == self._content(paths, status)
        except OSError:
            return True

    def _paths(self, item: Item) -> tuple[Path, ...]:
        files = (file for file in item.files if not self._sources.is_kept(file))
        own = (path for file in files for path in [frame.path for frame in file.frames] or [file.path])
        return tuple(one for path in own for one in self._with_subtitles(path))

    def _with_subtitles(self, path: Path) -> list[Path]:
        names = [] if path.suffix.lower() in PICTURE_ENDINGS else named_for(path.name, self._subtitles_in(path.parent))
        if not path.is_file():  # reading a pipe would never end
            raise FileNotFoundError
        return [path, *(other for other in map(path.with_name, names) if other.is_file())]


def _flags(template: Request, settings: Settings, each_page: bool) -> dict[str, Any]:
    """Gives all that the answers depend on but the model, by the flags' names, and leaves out the defaults."""
    first = template.messages[0]
    flags = {
        "prompt": first.text,
        "revision": settings.revision,
        "each_page": each_page or None,
        **template.generation.model_dump(exclude_defaults=True),
        **changed_fields(template, Request(template.messages, template.generation)),
        **changed_fields(first.attachments[0].selection, Selection()),
    }
    given = {name: value for name, value in flags.items() if value not in (None, "")}
    return dict(json.loads(json.dumps(given, default=repr)))


def _status(paths: tuple[Path, ...]) -> str:
    statuses = [(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(Path.stat, paths)]
    return _short_hash(repr(statuses).encode())


def _content(paths: tuple[Path, ...]) -> str:
    digests = b""
    for path in paths:
        with path.open("rb") as file:
            digests += hashlib.file_digest(file, "sha256").digest()
    return _short_hash(digests)


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
