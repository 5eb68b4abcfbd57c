"""Settles which of the rows that an output holds still answer a batch's items."""

import contextlib
import os
from collections.abc import Callable, Iterator

from ...conversation import Request
from ...errors import UserError
from ...notes import Note
from ...settings import Settings
from . import rows
from .fingerprints import FileFingerprints
from .formats import Row
from .item import Item
from .ledger import Ledger, name_of
from .output import Output
from .question import OtherQuestionError, compare, describe, fingerprint


class Resumption:
    """An item that the output answers is marked as done. Nothing is written before `settle`."""

    def __init__(
        self,
        output: Output,
        ledger: Ledger,
        files: FileFingerprints,
        template: Request,
        settings: Settings,
        each_page: bool,
    ) -> None:
        self._output, self._ledger, self._files = output, ledger, files
        self._describe: Callable[[str], Row] = lambda model: describe(template, settings, model, each_page)
        self._template, self.question = template, fingerprint(self._describe(""))
        self._questions: set[str | None] = set()  # of the rows that have an answer; None where it is not recorded
        self.models: set[str] = set()  # that made the rows which are kept
        self._has_changed = self._starts_again = False

    def match(self) -> list[str]:
        """Returns the notes."""
        ledger, outdated = self._ledger, 0
        for number, _, record in ledger.records():
            row = self._output.format.row(record)
            place = ledger.place_of(key := rows.key_of(row)) or ledger.open_place_of(key)
            if place and ledger.is_done(place):  # a copy that someone has made
                continue
            if rows.is_answer(row):
                self._questions.add(rows.recorded(row).get("question"))
                if place and self._is_current(item := ledger.item(place), row):
                    ledger.mark(place, is_done=True)
                    self.models.update(filter(None, [rows.recorded(row).get("model")]))
                    record = self._completed(item, row, record)
                elif place:
                    outdated += 1
            if place:
                ledger.set_record(number, record, place)
        note = Note(
            "Rows whose files have changed, or that the time limit cut off, are asked for again: {count:,}.",
            "asked_again",
            count=outdated,
        )
        return self._compare("") + [note] * bool(outdated)

    def _is_current(self, item: Item, row: Row) -> bool:
        return self._files.is_current(item, row, self._output.written_at) and not rows.is_cut_off(row)

    def _completed(self, item: Item, row: Row, record: Row) -> Row:
        """A row that was written without its item's id, its verdict or its answer's columns gains them."""
        more = self._output.format.record(item.labels | rows.verdicts(item, row))
        more |= self._output.format.answer_record(row) if item.has_schema(self._template) else {}
        if missing := {name: value for name, value in more.items() if value != "" and record.get(name, "") == ""}:
            self._has_changed = True
        return record | missing

    def _compare(self, model: str) -> list[str]:
        """Refuses an output with the answers to another question, or with --overwrite starts it again."""
        output = self._output
        try:
            notes = compare(output.asked, self._describe(model), output.name) if self._questions else []
            if self._questions - {None, self.question}:
                raise OtherQuestionError(
                    "The rows in '{name}' answer another question. Give another {@output}, or start again with "
                    "{@overwrite}.",
                    name=output.name,
                )
        except OtherQuestionError:
            if not output.overwrite:
                raise
            self._starts_again = True
            self._reopen(lambda _: True)
            self._questions.clear()
            return []
        if not output.asked and None in self._questions:
            return [
                Note(
                    "It is not known what the rows in '{name}' were asked. They are kept.",
                    "question_unknown",
                    name=output.name,
                )
            ]
        return notes

    def _reopen(self, is_wanted: Callable[[Row], bool]) -> int:
        count = 0
        for _, place, row in self._rows():
            if place and self._ledger.is_done(place) and is_wanted(row):
                self._ledger.mark(place, is_done=False)
                count += 1
        return count

    def _rows(self) -> Iterator[tuple[int, int | None, Row]]:
        return ((number, place, self._output.format.row(one)) for number, place, one in self._ledger.records())

    def follow_model(self, model: str, loaded: str) -> list[str]:
        """`loaded` is its fingerprint. Only now is a default model known."""
        if self._ledger.count(is_done=True):
            self._compare(model)
        if self.models <= {loaded} or not (
            count := self._reopen(lambda row: rows.recorded(row).get("model", loaded) != loaded)
        ):
            return []
        return [
            Note(
                "The model's weights or precision have changed, so {count:,} rows are asked for again.",
                "asked_again",
                count=count,
            )
        ]

    def settle(self, model: str, origins: set[str], withdraw: Callable[[Item, str], None]) -> tuple[int, list[str]]:
        """Takes out the rows that no longer hold. Returns how many failed ones stay, and the notes."""
        ledger, output, failed, notes = self._ledger, self._output, 0, list[str]()
        for number, place, row in self._rows():
            if place and ledger.is_done(place):
                continue
            if not (place or self._starts_again or self._is_obsolete(row, origins)):
                failed += bool(row.get("error"))
                continue
            if place and rows.is_answer(row):
                withdraw(ledger.item(place), str(row["text"]))
            output.drop(number, row)
            self._has_changed = True
        if self._starts_again:
            output.start_again()
        if ledger.count(is_done=False) or self._has_changed or output.is_behind:
            notes = output.rewrite()
        if not ledger.count(is_done=True):
            output.remember(self._describe(model))
        return failed, notes

    def _is_obsolete(self, row: Row, origins: set[str]) -> bool:
        """Whether a row without a place is for an edited item, or is a failure that no later run would try again."""
        if rows.recorded(row).get("list") in origins or self._ledger.has_name(name_of(row)):
            return True
        is_gone = bool(row.get("file")) and not os.path.lexists(row["file"])
        return bool(row.get("error") and (is_gone or self._ledger.place_of(rows.key_of(row))))

    def is_by_another_model(self, planned: Callable[[], str | None]) -> bool:
        with contextlib.suppress(UserError):
            return bool((model := planned()) and self.models - {model})
        return False
