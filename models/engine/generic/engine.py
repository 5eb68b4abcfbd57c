"""The engine for a model without a family: a queue, and one request at a time."""

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Container

import torch
from torch import Tensor

from ...conversation import FinishReason, Progress, Reply, Request
from ...errors import UserError, queue_full
from ...families.base import Batch
from ...families.generic import Clip, Generic
from ...hardware.allocator import release_cached_memory
from ...media.fit.fitter import Prompt, ask_for_interest, fit, too_long
from ...media.loader import MediaLoader
from ...media.source import View
from ...settings import Settings
from ...utils.fair_queue import FairQueue
from ...utils.slots import CancelledError
from .. import memory
from ..base import BaseEngine, BaseSequence, Emit
from ..output.logprobs import choose
from .runner import GenericRunner


class StoppedError(Exception):
    """Leaves `generate` when the answer is complete."""

    def __init__(self, reason: FinishReason) -> None:
        self.reason = reason


class GenericEngine(BaseEngine):
    family: Generic

    def __init__(self, runner: GenericRunner, settings: Settings, loader: MediaLoader, emit: Emit) -> None:
        super().__init__(runner.family, runner.plan, runner.model.generation_config, settings, loader, emit)
        self.runner, self.devices = runner, runner.loaded.devices
        self.waiting = FairQueue[BaseSequence]()
        self.running: list[BaseSequence] = []  # at most one
        self._changed, self._closed = threading.Condition(), False

    # Called from any thread.

    def submit(self, number: int, request: Request) -> BaseSequence:
        sequence = BaseSequence(number, request, self.new_completion(number, request))
        if request.is_prefetch:
            threading.Thread(target=self._prefetch, args=(sequence,), daemon=True).start()
            return sequence
        with self._changed:
            if self.waiting.has_no_room_for(sequence, self.running, 1 + self.settings.max_queue):
                self.emit(number, queue_full(self.settings.max_queue))
            else:
                self.waiting.append(sequence)
                self._admit()
        return sequence

    def cancel(self, number: int) -> None:
        with self._changed:
            for sequence in [one for one in (*self.running, *self.waiting) if one.number == number]:
                sequence.cancelled.set()
                if sequence in self.waiting:
                    self._retire(sequence, Reply(finish_reason="cancelled"))

    def _prefetch(self, sequence: BaseSequence) -> None:
        """Opens a prefetch's files and has them looked through for change, since there is no cache to fill."""
        try:
            self._fit(sequence)
        except Exception as error:
            self.emit(sequence.number, self.explain(error))
        else:
            self.emit(sequence.number, Reply())

    def promote(self, draft: str) -> None:
        """No prefetch waits here."""

    def forget(self, scopes: Container[str]) -> None:
        """This engine caches nothing."""

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for sequence in self.running:
                sequence.cancelled.set()
            self._changed.notify()

    def _admit(self) -> None:
        if self.waiting and not self.running:
            self.running.append(sequence := self.waiting.in_order()[0])
            self.waiting.serve(sequence)
            self._changed.notify()
        self.tell_places(self.waiting)

    def _retire(self, sequence: BaseSequence, ending: Reply | UserError) -> None:
        with self._changed:
            (self.running if sequence in self.running else self.waiting).remove(sequence)
            self.emit(sequence.number, ending)
            self._admit()

    # Called only from the engine's thread.

    def run(self) -> None:
        """Serves requests until `close` is called. Raises after a CUDA fault."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.running or self._closed)
                if self._closed:
                    return
                [sequence] = self.running
            ending: Reply | UserError
            try:
                ending = sequence.completion.finish(self._answer(sequence))
            except Exception as error:
                if memory.is_fault(error):
                    raise
                ending = self.explain(error)
            self.busy_since = None
            self._retire(sequence, ending)

    def _answer(self, sequence: BaseSequence) -> FinishReason:
        self.runner.on_block = functools.partial(self._check_in, sequence)
        try:
            inputs = self._prepare(sequence)
            self._check_in(sequence)
            self.emit(sequence.number, Progress("prompt", 0, len(sequence.prompt.ids)))
            forced = list(sequence.completion.forced_ids)
            tokens = len(forced) + sequence.completion.most_tokens
            self.runner.generate(inputs, tokens, functools.partial(self._choose, sequence, forced))
        except CancelledError:
            return "cancelled"
        except StoppedError as stopped:
            return stopped.reason
        return "stop"  # by a rule of the checkpoint's generation config

    def _fit(self, sequence: BaseSequence) -> tuple[Request, Generic, Prompt]:
        request, shape = sequence.completion.prepare(), self.plan.shape
        generation, family = request.generation, self.family.for_request(request)
        messages, room = self.open_files(sequence, request), self.room(shape.context, shape.picture)
        try:
            fitted = fit(family, messages, generation, room)
        except UserError as error:  # some processors cut even a small picture into many tiles
            if error.code != "context_length_exceeded" or not (untiled := family.untiled()):
                raise
            family, fitted = untiled, fit(untiled, messages, generation, room)
        ask_for_interest(fitted, request)
        return request, family, fitted

    def _prepare(self, sequence: BaseSequence) -> Batch:
        request, family, fitted = self._fit(sequence)
        shape, report = self.plan.shape, functools.partial(self.emit, sequence.number)

        def read(view: View) -> list[Clip]:
            with contextlib.closing(self.loader.frames(view, sequence.cancelled, report)) as frames:
                return [family.clip(view, list(frames))]

        inputs, counts = family.inputs([message.convert(read) for message in fitted.messages])
        if len(ids := inputs["input_ids"][0].tolist()) >= shape.context:
            raise too_long(len(ids), self.room(shape.context, shape.picture))
        shown = iter(family.as_shown(fitted.views, ids, counts))
        notes = fitted.notes + family.media_notes(fitted.messages[-1].attachments) + family.request_notes(request)
        sequence.prompt = Prompt(
            [message.convert(lambda _: [next(shown)]) for message in fitted.messages], ids, [], notes
        )
        sequence.completion.begin(family, sequence.prompt)
        return inputs

    def _check_in(self, sequence: BaseSequence) -> None:
        self.busy_since = time.monotonic()
        if sequence.cancelled.is_set():
            raise CancelledError

    def _choose(self, sequence: BaseSequence, forced: list[int], logits: Tensor) -> int:
        self._check_in(sequence)
        if forced:
            return forced.pop(0)
        [sampled] = choose(logits, [sequence.completion.sampling])()
        if reason := sequence.completion.add(sampled):
            raise StoppedError(reason)
        return sampled.token

    def explain(self, error: Exception) -> UserError:
        traceback.clear_frames(error.__traceback__)  # they hold the request's tensors
        if isinstance(error, torch.OutOfMemoryError):
            release_cached_memory()
            return memory.out_of_memory(error, self.devices)
        return super().explain(error)
