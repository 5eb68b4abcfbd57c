"""The engine for a model without a family: a queue, and one request at a time."""

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from ...conversation import Message, Progress, Request
from ...errors import UserError, queue_full
from ...families.base import Batch
from ...families.generic import Clip, Generic
from ...hardware.allocator import release_cached_memory
from ...media.fit.fitter import Prompt, Room, too_long
from ...media.loader import MediaLoader
from ...media.source import Media, View
from ...results import FinishReason, Reply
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


@dataclass(eq=False)
class GenericSequence(BaseSequence):
    fitted: tuple[Request, Generic, Prompt] | None = None  # once its files have been fitted


class GenericEngine(BaseEngine):
    family: Generic

    def __init__(self, runner: GenericRunner, settings: Settings, loader: MediaLoader, emit: Emit) -> None:
        super().__init__(runner.family, runner.plan, runner.model.generation_config, settings, loader, emit)
        self.runner, self.devices = runner, runner.loaded.devices
        self.fitting: list[GenericSequence] = []  # those that wait for their files to be opened or scored
        self.waiting = FairQueue[GenericSequence]()
        self.running: list[GenericSequence] = []  # at most one
        self._changed, self._closed = threading.Condition(), False

    # Called from any thread.

    def submit(self, number: int, request: Request) -> GenericSequence:
        """Files are fitted before their request is queued, so that nobody waits while one is scored."""
        sequence = GenericSequence(number, request, self.new_completion(number, request))
        with self._changed:
            if request.attachments or request.is_prefetch:
                self.fitting.append(sequence)
                threading.Thread(target=self._fit_and_enqueue, args=(sequence,), daemon=True).start()
            else:
                self._enqueue(sequence)
        return sequence

    def cancel(self, number: int) -> None:
        with self._changed:
            for sequence in [one for one in (*self.running, *self.waiting, *self.fitting) if one.number == number]:
                sequence.cancelled.set()
                if sequence not in self.running:
                    self._retire(sequence, Reply(finish_reason="cancelled"))

    def _fit_and_enqueue(self, sequence: GenericSequence) -> None:
        """A prefetch ends once it is fitted, since there is no cache to fill."""
        ending: Reply | UserError | None = Reply() if sequence.request.is_prefetch else None
        try:
            sequence.fitted = self._fit(sequence)
        except CancelledError:
            return
        except Exception as error:
            ending = self.explain(error)
        with self._changed:
            if sequence not in self.fitting:  # it was cancelled
                return
            if ending:
                self._retire(sequence, ending)
            else:
                self.fitting.remove(sequence)
                self._enqueue(sequence)

    def _enqueue(self, sequence: GenericSequence) -> None:
        if self.waiting.has_no_room_for(sequence, self.running, 1 + self.settings.max_queue):
            self.emit(sequence.number, queue_full(self.settings.max_queue))
        else:
            self.waiting.append(sequence)
            self._admit()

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

    def _retire(self, sequence: GenericSequence, ending: Reply | UserError) -> None:
        with self._changed:
            for holder in (self.running, self.waiting, self.fitting):
                if sequence in holder:
                    holder.remove(sequence)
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

    def _answer(self, sequence: GenericSequence) -> FinishReason:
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

    def _fit(self, sequence: GenericSequence) -> tuple[Request, Generic, Prompt]:
        return self.fit_request(sequence, self.room(self.plan.shape.context, self.plan.shape.picture))

    def fit_messages(
        self, family: Generic, messages: list[Message[Media]], request: Request, room: Room
    ) -> tuple[Generic, Prompt]:
        try:
            return super().fit_messages(family, messages, request, room)
        except UserError as error:  # some processors cut even a small picture into many tiles
            if error.code != "context_length_exceeded" or not (untiled := family.untiled()):
                raise
            return super().fit_messages(untiled, messages, request, room)

    def _prepare(self, sequence: GenericSequence) -> Batch:
        request, family, fitted = sequence.fitted or self._fit(sequence)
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

    def _check_in(self, sequence: GenericSequence) -> None:
        self.busy_since = time.monotonic()
        if sequence.cancelled.is_set():
            raise CancelledError

    def _choose(self, sequence: GenericSequence, forced: list[int], logits: Tensor) -> int:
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
