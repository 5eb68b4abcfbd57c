"""Asks many questions side by side, and keeps a row for each."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

import natsort

from ...backends.fetching import planned_fingerprint
from ...conversation import Message, Request
from ...errors import UserError
from ...notes import Note, Text
from ...results import Reply
from ...serving.manager import Manager
from ...settings import Settings
from ..asker import Outcome, Pool
from ..pace import Pace, TaskProgress
from .captions import Captions
from .inputs import Inputs, each_page
from .item import Item, Row, as_partial, is_answer
from .markdown import Markdown
from .output import ENDINGS, Output
from .preflight import NO_QUESTION, check_askable, check_files, preview, settle_answers
from .question import for_pages, request_for
from .results import BatchOptions, BatchSummary, Score
from .resuming import Resumption
from .schedule import Schedule, has_long_file, shared_parts
from .store import Store

FAILURES_IN_A_ROW = 10  # of the backend's, after which it is asked whether it can answer anything


class BackendDownError(UserError):
    pass


class Batch(contextlib.ExitStack):
    """Making one finds every mistake that can be found without the model. It holds the output until it is closed."""

    def __init__(self, given: Iterable[object], template: Request, settings: Settings, options: BatchOptions) -> None:
        """`template` is the request for each file, with `each_file` in the file's place."""
        super().__init__()
        self.settings = settings
        self.options = options
        if options.captions and options.each_page:
            raise UserError("{@captions} writes one answer for each file, so it cannot go with {@each_page}.")
        self.template = for_pages(template) if options.each_page else template
        self.summary = BatchSummary()
        self.notes = self.summary.notes
        output = options.output and Path(os.path.expanduser(options.output))
        self._inputs = Inputs(given, output, template.messages[0].text.strip(), options)
        self._captions = Captions(self._inputs.sources) if options.captions else None
        self.summary.captions = self._captions.counts if self._captions else None
        self._output: Output | None = None
        self._markdown: Markdown | None = None
        self._lists: set[str] = set()
        self._files_when_sent: dict[int, dict[str, str]] = {}  # the fingerprints of the items under way, by place
        self._store = self.enter_context(contextlib.closing(Store()))
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            self._read_inputs()
            if output:
                self._open(output)
            else:
                self._store.open_rows(None)
            if (options.media_root or "file" in options.named_columns) and not self._store.count_done():
                check_files(self._store)
            undo.pop_all()

    def _open(self, path: Path) -> None:
        options = self.options
        if options.each_page and (path.is_dir() or path.suffix.lower() not in ENDINGS):
            self._markdown = Markdown(path, options.overwrite)
        rows_file = self._markdown.rows_file if self._markdown else path
        self._output = self.enter_context(Output(rows_file, str(path), options.overwrite, self._store, self.notes))
        self._resumption = Resumption(
            self._output, self.template, self.settings, options.each_page, self._inputs.sources
        )
        self.notes += self._resumption.match()
        self._check_markdown()
        self.summary.output = os.path.realpath(path)

    def _read_inputs(self) -> None:
        first = self.template.messages[0]
        items = iter(self._inputs)
        if self.options.each_page:
            items = each_page(items, first.attachments[0].selection.pages, self.settings)
        long_count = 0
        for item in items:
            if not (item.error or item.prompt or item.messages or first.text.strip()):
                if item.title:  # a file that was named, or found in a folder
                    raise UserError(NO_QUESTION)
                item.error = NO_QUESTION
            self._store.add_item(item, *shared_parts(item, self.template.generation.system))
            long_count += has_long_file(item)
            if item.origin:
                self._lists.add(item.origin)
            if self._captions:
                self._captions.add(item)
        self.summary.files = self._store.count()
        check_askable(self._store, self._inputs)
        self._has_videos = long_count >= 0.1 * self.summary.files
        self.notes += self._inputs.notes + settle_answers(self._store, self._inputs.survey)

    @property
    def preview(self) -> str:
        """What the first item of a list will send, and the columns that are only carried along."""
        return preview(self._store, self.template, self._inputs.survey)

    def _check_markdown(self) -> None:
        if self._markdown:
            self._markdown.check((item, self._store.row_at(place) is None) for place, item in self._store.items())

    @property
    def has_questions(self) -> bool:
        return any(not item.error for _, item in self._store.items(is_done=False))

    def needs_model(self) -> bool:
        """Even a finished batch does, if another model would answer now. Only another server has to be asked that."""
        if self.has_questions or not (self._output and self._resumption.models):
            return self.has_questions
        if self.settings.is_remote:
            return True
        try:
            planned = planned_fingerprint(self.settings)
        except UserError:
            return False
        return bool(planned and self._resumption.models - {planned})

    def begin(self, manager: Manager | None) -> None:
        """Settles what is to be asked, and writes the rows that stay. A batch that has questions needs a manager."""
        if not self._output:
            return
        if manager:
            backend = manager.wait_until_ready(threading.Event(), lambda _: None)
            self.notes += self._resumption.follow_model(backend.model, backend.fingerprint)
            self._check_markdown()
        self.summary.failed = self._resumption.write(self._lists, self._captions)
        self.summary.resumed = self._store.count_done()
        self.summary.model = self._output.flags.get("model")

    def rows(
        self,
        manager: Manager | None,
        report: Callable[[TaskProgress], None] = lambda _: None,
        warn: Callable[[Item, str], None] = lambda item, problem: None,
    ) -> Generator[Row, None, None]:
        """Does the work, after `begin`, and gives every item's row in order. `warn` hears of each problem at once."""
        caption_notes: dict[int, list[Note]] = {}
        for place, item in self._store.items(is_done=True):
            row = self._row_at(place, item)
            self._count(item, row)
            if self._captions and (note := self._captions.write(item, str(row["text"]))):
                warn(item, note)
                caption_notes[place] = [note]
        with contextlib.closing(self._ask(manager, report, warn)) as work:
            for place, item in self._store.items():
                while not (row := self._row_at(place, item)):
                    next(work)
                if is_answer(row):
                    row = item.head | Reply().to_json() | row  # an imported row may lack fields
                    notes = [*row["notes"], *self.notes, *caption_notes.pop(place, ())]
                    row["notes"] = list(dict.fromkeys(map(str, notes)))
                yield row
        self.summary.groups = dict(natsort.natsorted(self.summary.groups.items(), key=lambda group: group[0]))
        if self._output and self.summary.resumed < self.summary.files:
            self._output.write()
        if self._markdown:
            self._markdown.write((item, self._row_at(place, item)) for place, item in self._store.items())

    def _row_at(self, place: int, item: Item) -> Row:
        """Gives an item's row, or an empty one. The labels are the item's own, since a CSV has only their text."""
        row = self._store.row_at(place)
        return row | item.head | item.grade(row) if row else {}

    def _count(self, item: Item, row: Row) -> None:
        summary = self.summary
        summary.partial += bool(row.get("partial"))
        if not (verdict := item.verdict(row)):
            summary.ungraded += "expected" in row
            return
        summary.unreadable += verdict.choice == ""
        scores: list[Score] = [summary]
        if self.options.group_by:
            scores.append(summary.groups.setdefault(item.group or "", Score()))
        for score in scores:
            score.graded += 1
            score.correct += verdict.is_correct

    def _ask(
        self, manager: Manager | None, report: Callable[[TaskProgress], None], warn: Callable[[Item, str], None]
    ) -> Generator[None, None, None]:
        """Each step stores one more row."""
        total = self.summary.files
        resumed = self.summary.resumed
        pool = Pool(manager, threading.Event(), self._has_videos) if manager else None
        pace = Pace(Text("Answering"), total, resumed, pool.width if pool else 1)
        report(pace.at(resumed))
        with contextlib.closing(self._outcomes(pool)) as outcomes:
            for done, (place, outcome) in enumerate(outcomes, start=resumed + 1):
                self._keep(place, outcome, manager.notes if manager else [], warn)
                pace.step = Text("{done:,} of {total:,} rows", done=done, total=total)
                report(pace.at(done))
                yield

    def _keep(self, place: int, outcome: Outcome, model_notes: list[Note], warn: Callable[[Item, str], None]) -> None:
        item = self._store.item(place)
        row = item.head
        files = self._files_when_sent.pop(place, {})
        if isinstance(outcome, UserError):
            if self._output and item.content:
                row["fingerprint"] = item.fingerprint
            row["error"] = str(outcome)
            warn(item, outcome.text)
            self.summary.failed += 1
        else:
            if self._captions and (note := self._captions.write(item, outcome.text)):
                outcome.notes = [*outcome.notes, note]
                warn(item, note)
            row |= outcome.with_model_notes(model_notes).to_json()
            row |= item.grade(row)
            if any(note.code == "pages_left_out" for note in outcome.notes):
                row = as_partial(row)
            if self._output:
                if files != self._resumption.files.of(item):
                    files = {}  # the answer may be about either version, so the next run asks again
                made_by = {"question": self._resumption.question, "model": outcome.fingerprint}
                row["fingerprint"] = files | made_by | item.fingerprint
            self.summary.answered += 1
        if self._output:
            self._output.append(place, row, item.schema(self.template))
        else:
            self._store.link(place, self._store.put_row(row, {}))
        self._count(item, row)

    def _outcomes(self, pool: Pool | None) -> Generator[tuple[int, Outcome], None, None]:
        if pool is None:
            yield from ((place, UserError(item.error)) for place, item in self._store.items(is_done=False))
            return
        failures = 0
        schedule = Schedule(self._store)
        requests = self._requests(schedule, pool.manager)
        with contextlib.closing(pool.send(requests)) as outcomes, contextlib.closing(schedule):
            for place, outcome in outcomes:
                schedule.end(place)
                yield place, outcome
                failures = 0 if isinstance(outcome, Reply) else failures + _is_backend_failure(outcome)
                if failures == FAILURES_IN_A_ROW:
                    self._check_backend(pool)
                    failures = 0

    def _requests(self, places: Iterable[int], manager: Manager) -> Iterator[tuple[int, Request | UserError]]:
        convention = manager.backend.identity.convention if manager.backend else None
        for place in places:
            item = self._store.item(place)
            try:
                request = request_for(item, self.template, manager.loader, convention)
            except UserError as error:
                yield place, error
                continue
            if self._output:
                self._files_when_sent[place] = self._resumption.files.of(item)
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


def _is_backend_failure(outcome: Outcome) -> bool:
    return isinstance(outcome, UserError) and outcome.code in ("unavailable", "busy")
