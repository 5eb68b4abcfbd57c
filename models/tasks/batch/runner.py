"""Asks many questions side by side, and keeps a row for each."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...backends.fetching import planned_fingerprint
from ...conversation import Message, Reply, Request, question
from ...errors import UserError
from ...notes import Note, Text
from ...serving.manager import Manager
from ...settings import Settings
from ..asker import Outcome, Pool
from ..pace import Pace, TaskProgress
from . import pages, rows
from .captions import Captions
from .fingerprints import FileFingerprints
from .formats import Row
from .inputs import Inputs
from .item import Item
from .ledger import Ledger
from .markdown import Markdown
from .output import Output
from .question import request_for
from .resuming import Resumption
from .schedule import Schedule, is_long, shared_parts

FAILURES_IN_A_ROW = 10  # of the backend's, after which it is asked whether it can answer anything


class BackendDownError(UserError):
    pass


@dataclass(frozen=True)
class BatchOptions:
    output: Path | None = None
    captions: bool = False
    overwrite: bool = False
    each_page: bool = False


class Batch(contextlib.ExitStack):
    """Making one finds every mistake that can be found without the model. It holds the output until it is closed."""

    def __init__(self, given: Iterable[object], template: Request, settings: Settings, options: BatchOptions) -> None:
        """`template` is the request for each file, with `each_file` in the file's place."""
        super().__init__()
        self.settings, self.options, self.notes = settings, options, list[str]()
        self._inputs = Inputs(given, options.output, has_prompt=bool(template.messages[0].text.strip()))
        self.template = _for_pages(template, options) if options.each_page else template
        self.counts = Counter[str]()  # `answered` counts this run's rows, and `failed` all of the output's
        self.captions = Captions(self._inputs.sources) if options.captions else None
        self._files, self._origins = FileFingerprints(self._inputs.sources), set[str]()
        self._sources: dict[int, Row] = {}  # the fingerprint of each file that is being asked about, by its place
        self.ledger = self.enter_context(contextlib.closing(Ledger()))
        self.output: Output | None = None
        self._markdown: Markdown | None = None
        try:
            self._read_inputs()
            if options.output:
                self._open(options.output)
        except BaseException:
            self.close()
            raise
        self.total, self.resumed = self.ledger.count(), self.ledger.count(is_done=True)

    def _read_inputs(self) -> None:
        first, items = self.template.messages[0], iter(self._inputs)
        if self.options.each_page:
            items = pages.each_page(items, first.attachments[0].selection.pages, self.settings)
        refusal, can_ask, long = "", False, 0
        for item in items:
            if not (item.error or item.prompt or item.messages or first.text.strip()):
                raise UserError("A batch needs a question for its files. Give one with {@prompt}.")
            refusal, can_ask, long = refusal or item.error, can_ask or not item.error, long + is_long(item)
            self.ledger.add_item(item, *shared_parts(item, self.template.generation.system))
            self._origins.update(filter(None, [item.origin]))
            if self.captions:
                self.captions.add(item)
        if not can_ask and not (refusal and self.ledger.item(1).content and self.ledger.item(1).files):
            raise UserError(
                refusal
                or Note(
                    "No picture, video or PDF was found. Hidden files and the output itself are passed over.",
                    "no_inputs",
                )
            )
        self._has_videos = long >= 0.1 * self.ledger.count()
        self.notes += self._inputs.notes

    def _open(self, path: Path) -> None:
        if self.options.each_page and Markdown.is_meant(path):
            self._markdown = Markdown(path, self.options.overwrite)
            self._markdown.prepare()
        rows_file = self._markdown.rows_file if self._markdown else path
        self.output = self.enter_context(Output(rows_file, str(path), self.options.overwrite, self.ledger))
        self.output.format.expect(self.template.schema)
        self._earlier = Resumption(
            self.output, self.ledger, self._files, self.template, self.settings, self.options.each_page
        )
        self.notes += self._earlier.match()
        self._check_markdown()

    def _check_markdown(self) -> None:
        if self._markdown:
            self._markdown.check((item, not self.ledger.is_done(place)) for place, item in self.ledger.items())

    @property
    def has_questions(self) -> bool:
        return any(not item.error for _, item in self.ledger.items(is_done=False))

    def needs_model(self) -> bool:
        """Even a finished batch does, if another model would answer now. Only another server has to be asked that."""
        if self.has_questions or not (self.output and self._earlier.models):
            return self.has_questions
        return self.settings.is_remote or self._earlier.is_by_another_model(lambda: planned_fingerprint(self.settings))

    def begin(self, manager: Manager | None) -> list[str]:
        """Settles what is to be asked, and returns the notes on that. A batch that has questions needs a manager."""
        if not self.output:
            return []
        notes, model = list[str](), ""
        if manager:
            backend = manager.wait_until_ready(threading.Event(), lambda _: None)
            notes += self._earlier.follow_model(model := backend.model, backend.fingerprint)
            self._check_markdown()
        withdraw = self.captions.withdraw if self.captions else lambda item, text: None
        self.counts["failed"], later = self._earlier.settle(model, self._origins, withdraw)
        self.resumed = self.ledger.count(is_done=True)
        return notes + later

    def row_at(self, place: int, item: Item) -> Row:
        """Of an item that is done. A CSV has only the text of its labels, so they are taken from the item."""
        record = self.ledger.record_at(place)
        row = (self.output.format.row(record) if self.output else record) | rows.opening(item)
        return row | (rows.verdicts(item, row) if rows.is_answer(row) else {})

    def run(
        self, manager: Manager | None, report: Callable[[TaskProgress], None] = lambda _: None
    ) -> Generator[tuple[int, Item, Row, list[str]], None, None]:
        """After `begin`. Each item with its place, its row and the notes on its caption. Earlier rows come first."""
        for place, item in self.ledger.items(is_done=True):
            rows.tally(self.counts, row := self.row_at(place, item))
            yield place, item, row, self.captions.write(item, str(row["text"])) if self.captions else []
        pool = Pool(manager, threading.Event(), self._has_videos) if manager else None
        pace = Pace(Text("Answering"), self.total, self.resumed, pool.width if pool else 1)
        if self.resumed < self.total:
            report(pace.at(self.resumed))
        with contextlib.closing(self._outcomes(pool)) as outcomes:
            for done, (place, outcome) in enumerate(outcomes, start=self.resumed + 1):
                row, notes = self._store(
                    place, item := self.ledger.item(place), outcome, manager.notes if manager else []
                )
                pace.step = Text("{done:,} of {total:,} rows", done=done, total=self.total)
                report(pace.at(done))
                yield place, item, row, notes
        if self.output and (not self.ledger.is_in_order() or self.output.was_changed()):
            self.notes += self.output.rewrite(in_order=True)
        if self._markdown:
            self._markdown.write((item, self.row_at(place, item)) for place, item in self.ledger.items())

    def _store(self, place: int, item: Item, outcome: Outcome, model_notes: list[str]) -> tuple[Row, list[str]]:
        row, source, notes = rows.opening(item), self._sources.pop(place, {}), list[str]()
        if isinstance(outcome, Reply):
            notes = self.captions.write(item, outcome.text) if self.captions else []
            outcome.notes = outcome.notes + notes
            row |= outcome.to_json(model_notes)
            row |= rows.verdicts(item, row)
        if self.output and isinstance(outcome, Reply):
            if source != self._files.of(item):  # the answer may be about either version, so it is asked for again
                source = {}
            row["fingerprint"] = source | {"question": self._earlier.question, "model": outcome.fingerprint}
            row["fingerprint"] |= rows.identity(item)
        elif self.output and item.content:
            row["fingerprint"] = rows.identity(item)
        if isinstance(outcome, UserError):
            row["error"] = str(outcome)
        if self.output:
            self.notes += self.output.add(row, place, item.has_schema(self.template))
        else:
            self.ledger.add_record(row, place)
        self.ledger.mark(place, is_done=True)
        self.counts["failed" if "error" in row else "answered"] += 1
        rows.tally(self.counts, row)
        return row, notes

    def _outcomes(self, pool: Pool | None) -> Generator[tuple[int, Outcome], None, None]:
        if pool is None:
            yield from ((place, UserError(item.error)) for place, item in self.ledger.items(is_done=False))
            return
        failures, schedule = 0, Schedule(self.ledger)
        requests = self._requests(schedule, pool.manager)
        with contextlib.closing(pool.send(requests)) as outcomes, contextlib.closing(schedule):
            for place, outcome in outcomes:
                schedule.ended(place)
                yield place, outcome
                failures = 0 if isinstance(outcome, Reply) else failures + _is_backend_failure(outcome)
                if failures == FAILURES_IN_A_ROW:
                    self._check_backend(pool)
                    failures = 0

    def _requests(self, schedule: Schedule, manager: Manager) -> Iterator[tuple[int, Request | UserError]]:
        for place in schedule:
            try:
                request = request_for(item := self.ledger.item(place), self.template, manager.loader)
            except UserError as error:
                yield place, error
            else:
                self._sources[place] = self._files.of(item) if self.output else {}
                yield place, request

    def _check_backend(self, pool: Pool) -> None:
        """A question without a file tells a backend that is down from a run of files that it cannot take."""
        greeting = Request((Message("user", ("Hello",)),), self.template.generation.replace(max_new_tokens=1))
        [(_, outcome)] = pool.send([(0, greeting)])
        if _is_backend_failure(outcome):
            reason = Text(
                "The batch stopped, since the model no longer answers. {cause} Run it again to go on.", cause=outcome
            )
            raise BackendDownError(reason, "unavailable")


def _for_pages(template: Request, options: BatchOptions) -> Request:
    if options.captions:
        raise UserError("{@captions} writes one answer for each file, so it cannot go with {@each_page}.")
    first, generation = template.messages[0], template.generation
    if not generation.is_given("max_new_tokens") and generation.thinking == "off":
        generation = generation.replace(max_new_tokens=pages.PAGE_TOKENS)
    asked = question(first.text if first.text.strip() else pages.TRANSCRIBE, first.attachments)
    return replace(template, messages=(asked,), generation=generation)


def _is_backend_failure(outcome: Outcome) -> bool:
    return isinstance(outcome, UserError) and outcome.code in ("unavailable", "busy")
