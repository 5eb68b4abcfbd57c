"""Asks one question of each of many files, side by side, and keeps a row for each."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from ...backends.fetching import planned_fingerprint
from ...conversation import Message, Reply, Request
from ...errors import UserError
from ...serving.manager import Manager
from ...settings import Settings
from ...utils.i18n import Text
from ..inputs import PICTURE_ENDINGS
from ..pace import Pace, TaskProgress
from ..pool import Outcome, Pool
from .captions import Captions
from .fingerprints import FileFingerprints, recorded
from .formats import Row
from .inputs import Inputs, Item, Key, key_of
from .output import Output
from .question import OtherQuestionError, compare, describe, fingerprint, request_for

FAILURES_IN_A_ROW = 10  # of the backend's, after which it is asked whether it can answer anything


class BackendDownError(UserError):
    pass


class Batch(contextlib.ExitStack):
    """Making one finds every mistake that can be found without the model. It holds the output until it is closed."""

    def __init__(
        self,
        paths: Iterable[Path],
        template: Request,
        settings: Settings,
        output: Path | None,
        captions: bool,
        overwrite: bool,
    ) -> None:
        """`template` is the request for each file, with `each_file` in the file's place."""
        super().__init__()
        inputs = Inputs(paths, output)
        self.template, self.settings, self.items, self.notes = template, settings, inputs.items, inputs.notes
        if not template.messages[0].text.strip() and not all(item.prompt or item.error for item in self.items):
            raise UserError("A batch needs a question for its files. Give one with --prompt.")
        self.captions = Captions(self.items) if captions else None
        self.earlier: dict[Key, Row] = {}  # the answers that the output holds already
        self.answered = self.failed = 0  # the first counts this run's rows, the second all of the output's
        self._question, self._files = fingerprint(describe(template, settings, "")), FileFingerprints()
        self._outdated: dict[Key, Row] = {}  # the answers that it holds, but which are to be asked for again
        self._sources: dict[int, Row] = {}  # the fingerprint of each file that is being asked about, by its place
        self.output = None if output is None else self.enter_context(Output(output, overwrite))
        try:
            if self.output:
                self._resume(self.output)
        except BaseException:
            self.close()
            raise
        self.pending = [item for item in self.items if item.key not in self.earlier]

    def _resume(self, output: Output) -> None:
        rows = {_key(row): row for row in map(output.format.row, output.records) if _is_answer(row)}
        self.notes += self._compare(output, rows, "")
        for item in self.items if output.records else ():
            if row := rows.get(item.key):
                is_current = self._files.is_current(item.file, row, output.written_at) and not _is_cut_off(row)
                (self.earlier if is_current else self._outdated)[item.key] = row
        if self._outdated:
            note = Text(
                "Rows whose files have changed, or that the time limit cut off, are asked for again: {count:,}.",
                count=len(self._outdated),
            )
            self.notes.append(note)

    def _compare(self, output: Output, rows: dict[Key, Row], model: str) -> list[str]:
        """Refuses an output with the answers to another question, or with --overwrite starts it again."""
        try:
            notes = compare(output.asked, describe(self.template, self.settings, model), output.name) if rows else []
            if any(recorded(row).get("question", self._question) != self._question for row in rows.values()):
                raise OtherQuestionError(
                    "The rows in '{name}' answer another question. "
                    "Give another --output, or start again with --overwrite.",
                    name=output.name,
                )
        except OtherQuestionError:
            if not output.overwrite:
                raise
            output.start_again()
            self._outdated |= self.earlier
            self.earlier = {}
            return []
        if not output.asked and not all(map(recorded, rows.values())):
            note = Text("It is not known what the rows in '{name}' were asked. They are kept.", name=output.name)
            return [note]
        return notes

    @property
    def has_questions(self) -> bool:
        return any(not item.error for item in self.pending)

    def needs_model(self) -> bool:
        """Even a finished batch does, if another model would answer now. Only another server has to be asked that."""
        if self.has_questions or not any(map(recorded, self.earlier.values())):
            return self.has_questions
        if self.settings.is_remote:
            return True
        with contextlib.suppress(UserError):
            return bool((model := planned_fingerprint(self.settings)) and self._by_another_model(model))
        return False

    def _by_another_model(self, model: str) -> list[Key]:
        return [key for key, row in self.earlier.items() if recorded(row).get("model", model) != model]

    def begin(self, manager: Manager | None) -> list[str]:
        """Settles what is to be asked, and returns the notes on that. A batch that has questions needs a manager."""
        if not (output := self.output):
            return []
        notes, model = list[str](), ""
        if manager:
            backend = manager.wait_until_ready(threading.Event(), lambda _: None)
            self._compare(output, self.earlier, model := backend.model)  # only now is a default model known
            if others := self._by_another_model(backend.fingerprint):
                self._outdated |= {key: self.earlier.pop(key) for key in others}
                note = Text(
                    "The model's weights or precision have changed, so {count:,} rows are asked for again. "
                    "The earlier ones are kept in '{name}'.",
                    count=len(others),
                    name=output.keep_copy(),
                )
                notes.append(note)
        self.pending = [item for item in self.items if item.key not in self.earlier]
        for item in self.pending:
            if self.captions and (row := self._outdated.get(item.key)):
                self.captions.withdraw(item, str(row["text"]))
        asked_again = {item.key for item in self.pending}
        kept = [one for one in output.records if not _goes(output.format.row(one), asked_again)]
        self.failed = sum(bool(output.format.row(one).get("error")) for one in kept)
        if self.pending or kept != output.records or not output.is_whole:
            output.replace(kept)
        if not self.earlier:
            output.remember(describe(self.template, self.settings, model))
        return notes

    def run(
        self, manager: Manager | None, report: Callable[[TaskProgress], None] = lambda _: None
    ) -> Generator[tuple[Item, Row, list[str]], None, None]:
        """After `begin`. Each item's row and the notes on its caption: the earlier ones, then the rest as they come."""
        for item in self.items:
            if row := self.earlier.get(item.key):
                yield item, row, self.captions.write(item, str(row["text"])) if self.captions else []
        before = len(self.items) - len(self.pending)
        pace = Pace(Text("Answering"), len(self.items), before)
        if self.pending:
            report(pace.at(before))
        with contextlib.closing(self._outcomes(manager)) as outcomes:
            for done, (place, outcome) in enumerate(outcomes, start=before + 1):
                row, notes = self._store(place, outcome, manager.notes if manager else [])
                pace.step = Text("{done:,} of {total:,} files", done=done, total=len(self.items))
                report(pace.at(done))
                yield self.pending[place], row, notes
        if self.output:
            self._put_in_order(self.output)

    def _put_in_order(self, output: Output) -> None:
        """The rows of files that are not among this run's inputs come first."""
        places = {item.key: place for place, item in enumerate(self.items)}
        ordered = sorted(output.records, key=lambda record: places.get(_key(output.format.row(record)), -1))
        if ordered != output.records:
            output.replace(ordered)

    def _store(self, place: int, outcome: Outcome, model_notes: list[str]) -> tuple[Row, list[str]]:
        item, source = self.pending[place], self._sources.pop(place, {})
        row: Row = {"file": item.file} | ({"prompt": item.prompt} if item.prompt else {})
        notes: list[str] = []
        if isinstance(outcome, Reply):
            notes = self.captions.write(item, outcome.text) if self.captions else []
            outcome.notes = outcome.notes + notes
            row |= outcome.to_json(model_notes)
            if self.output:
                row["fingerprint"] = source | {"question": self._question, "model": outcome.fingerprint}
        else:
            row["error"] = str(outcome)
        if self.output:
            self.output.add(row)
        self.answered += "error" not in row
        self.failed += "error" in row
        return row, notes

    def _outcomes(self, manager: Manager | None) -> Generator[tuple[int, Outcome], None, None]:
        """By each item's place among those pending."""
        yield from ((place, UserError(item.error)) for place, item in enumerate(self.pending) if item.error)
        if manager is None:
            return
        pictures = sum(os.path.splitext(item.file)[1].lower() in {*PICTURE_ENDINGS, ""} for item in self.pending)
        pool: Pool[int] = Pool(manager, threading.Event(), has_videos=pictures <= 0.9 * len(self.pending))
        failures = 0
        with contextlib.closing(pool.ask(self._requests())) as outcomes:
            for place, outcome in outcomes:
                yield place, outcome
                failures = 0 if isinstance(outcome, Reply) else failures + _is_backend_failure(outcome)
                if failures == FAILURES_IN_A_ROW:
                    self._check_backend(pool)
                    failures = 0

    def _requests(self) -> Iterator[tuple[int, Request]]:
        for place, item in enumerate(self.pending):
            if not item.error:
                self._sources[place] = self._files.of(item.file) if self.output else {}
                yield place, request_for(item, self.template)

    def _check_backend(self, pool: Pool[int]) -> None:
        """A question without a file tells a backend that is down from a run of files that it cannot take."""
        greeting = Request((Message("user", ("Hello",)),), self.template.generation.replace(max_new_tokens=1))
        [(_, outcome)] = pool.ask([(0, greeting)])
        if _is_backend_failure(outcome):
            reason = Text(
                "The batch stopped, since the model no longer answers. {cause} Run it again to go on.", cause=outcome
            )
            raise BackendDownError(reason, "unavailable")


def _key(row: Row) -> Key:
    return key_of(row.get("file", ""), str(row.get("prompt", "")))


def _is_answer(row: Row) -> bool:
    return bool(row.get("finish_reason") and not row.get("error"))


def _is_cut_off(row: Row) -> bool:
    return row["finish_reason"] == "length" and "(--time-limit)" in str(row.get("notes"))


def _goes(row: Row, asked_again: set[Key]) -> bool:
    """A row goes if its file is to be asked about again. A failed one also goes if its file is no longer there."""
    return _key(row) in asked_again or bool(row.get("error") and "file" in row and not os.path.lexists(row["file"]))


def _is_backend_failure(outcome: Outcome) -> bool:
    return isinstance(outcome, UserError) and outcome.code in ("unavailable", "busy")
