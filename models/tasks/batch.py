"""Asks one question of each of many files, side by side, and keeps a row for each."""

import contextlib
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from ..conversation import Message, Reply, Request
from ..errors import UserError
from ..manager import Manager
from ..settings import Settings
from ..utils.i18n import Text
from .batch_captions import Captions
from .batch_formats import Row
from .batch_inputs import Inputs, Item, Key, key_of
from .batch_output import Output
from .batch_question import compare, describe, request_for
from .inputs import PICTURE_ENDINGS
from .pace import Pace, TaskProgress
from .pool import Outcome, Pool

# Requests under way at once. On a CPU they share the cores, and each one's time limit runs meanwhile.
# Someone else's server has other users. Our own engine on cards takes its whole --max-batch.
CPU_WIDTH, CPU_WIDTH_FOR_VIDEO, REMOTE_WIDTH, VLLM_WIDTH = 16, 4, 8, 64
FAILURES_IN_A_ROW = 10  # of the backend's, after which it is asked whether it can answer anything


class BackendDownError(UserError):
    pass


class Batch(contextlib.ExitStack):
    """Making one finds every mistake that can be found without the model. It holds the output until it is closed."""

    def __init__(
        self, paths: Iterable[Path], template: Request, settings: Settings, output: Path | None, captions: bool
    ) -> None:
        """`template` is the request for each file, with EACH_FILE in the file's place."""
        super().__init__()
        inputs = Inputs(paths, output)
        self.template, self.settings, self.items, self.notes = template, settings, inputs.items, inputs.notes
        if not template.messages[0].text.strip() and not all(item.prompt or item.error for item in self.items):
            raise UserError("A batch needs a question for its files. Give one with --prompt.")
        self.captions = Captions(self.items) if captions else None
        self.earlier: dict[Key, Row] = {}  # the answers that the output holds already
        self.answered = self.failed = 0  # the first counts this run's rows, the second all of the output's
        self._kept: list[Row] = []
        self.output = None if output is None else self.enter_context(Output(output))
        try:
            if self.output:
                self._resume(self.output)
        except BaseException:
            self.close()
            raise
        self.pending = [item for item in self.items if item.key not in self.earlier]

    def _resume(self, output: Output) -> None:
        """A failed row goes if its file is to be asked about again, or is no longer there. Other rows stay."""
        wanted = {item.key for item in self.items}
        for record in output.records:
            row = output.format.row(record)
            key = key_of(row.get("file", ""), str(row.get("prompt", "")))
            if row.get("finish_reason") and not row.get("error"):
                self.earlier[key] = row
            elif key in wanted or (row.get("error") and "file" in row and not os.path.lexists(row["file"])):
                continue
            self.failed += bool(row.get("error"))
            self._kept.append(record)
        if self.earlier:
            self.notes += compare(output.asked, describe(self.template, self.settings, ""), output.name)

    @property
    def needs_model(self) -> bool:
        return any(not item.error for item in self.pending)

    def run(
        self, manager: Manager | None, report: Callable[[TaskProgress], None] = lambda _: None
    ) -> Generator[tuple[Item, Row, list[str]], None, None]:
        """Each item's row and what is to be said of its caption: the earlier ones first, then the rest as they come.

        The manager has loaded its model, and may be None unless the batch `needs_model`.
        """
        if self.output:
            self._begin(self.output, manager.model if manager else "")
        for item in self.items:
            if row := self.earlier.get(item.key):
                yield item, row, self.captions.write(item, str(row["text"])) if self.captions else []
        done = len(self.items) - len(self.pending)
        order: list[int] = []  # of the new rows' items, as they were written
        pace = Pace(Text("Answering"), len(self.items), done)
        model_notes = list(manager.backend.notes) if manager and manager.backend else []
        if self.pending:
            report(pace.at(done))
        with contextlib.closing(self._outcomes(manager)) as outcomes:
            for place, outcome in outcomes:
                item = self.pending[place]
                row, notes = self._store(item, outcome, model_notes)
                order.append(place)
                pace.step = Text("{done:,} of {total:,} files", done=done + len(order), total=len(self.items))
                report(pace.at(done + len(order)))
                yield item, row, notes
        if self.output and order != sorted(order):
            new = dict(zip(order, self.output.records[len(self._kept) :], strict=True))
            self.output.replace(self._kept + [new[place] for place in sorted(new)])

    def _begin(self, output: Output, model: str) -> None:
        asked = describe(self.template, self.settings, model)
        if self.earlier:
            compare(output.asked, asked, output.name)  # only now is a default model known
        else:
            output.remember(asked)
        if self.pending or self._kept != output.records or not output.is_whole:
            output.replace(list(self._kept))

    def _store(self, item: Item, outcome: Outcome, model_notes: list[str]) -> tuple[Row, list[str]]:
        row: Row = {"file": item.file} | ({"prompt": item.prompt} if item.prompt else {})
        notes: list[str] = []
        if isinstance(outcome, Reply):
            notes = self.captions.write(item, outcome.text) if self.captions else []
            outcome.notes = outcome.notes + notes
            row |= outcome.to_json(model_notes)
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
        pool: Pool[int] = Pool(manager, _width(manager, self.pending), threading.Event())
        failures = 0
        with contextlib.closing(pool.ask(self._requests())) as outcomes:
            for place, outcome in outcomes:
                yield place, outcome
                failures = 0 if isinstance(outcome, Reply) else failures + _is_backend_failure(outcome)
                if failures == FAILURES_IN_A_ROW:
                    self._check_backend(pool)
                    failures = 0

    def _requests(self) -> Iterator[tuple[int, Request]]:
        return ((place, request_for(item, self.template)) for place, item in enumerate(self.pending) if not item.error)

    def _check_backend(self, pool: Pool[int]) -> None:
        """A question without a file tells a backend that is down from a run of files that it cannot take."""
        greeting = Request((Message("user", ("Hello",)),), self.template.generation.replace(max_new_tokens=1))
        [(_, outcome)] = pool.ask([(0, greeting)])
        if _is_backend_failure(outcome):
            reason = Text(
                "The batch stopped, since the model no longer answers. {cause} Run it again to go on.", cause=outcome
            )
            raise BackendDownError(reason, "unavailable")


def _is_backend_failure(outcome: Outcome) -> bool:
    return isinstance(outcome, UserError) and outcome.code in ("unavailable", "busy")


def _width(manager: Manager, items: list[Item]) -> int:
    settings, plan = manager.settings, manager.backend and manager.backend.plan
    if settings.backend != "local":
        return settings.given_max_batch or (REMOTE_WIDTH if settings.is_remote else VLLM_WIDTH)
    if settings.given_max_batch or not (plan and plan.on_cpu):
        return settings.max_batch
    pictures = sum(os.path.splitext(item.file)[1].lower() in {*PICTURE_ENDINGS, ""} for item in items)
    return CPU_WIDTH if pictures > 0.9 * len(items) else CPU_WIDTH_FOR_VIDEO
