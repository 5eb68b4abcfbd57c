"""The engine for a model without a family: a queue, and one request at a time."""

import contextlib
import functools
import logging
import threading
import time
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...conversation import Event, FinishReason, Progress, Reply, Request
from ...errors import UserError, gist, queue_full
from ...families.base import Batch
from ...families.generic import Clip, Generic
from ...media.fit.fitter import Prompt, Room, fit, open_files, too_long
from ...media.loader import MediaLoader
from ...media.source import View
from ...settings import Settings
from ...utils.fair_queue import QueueKey, RoundRobin, is_full
from ...utils.slots import CancelledError
from .. import memory
from ..engine import CPU_FRAMES, CPU_PIXELS
from ..output import sampler
from ..output.completion import BaseEngine, Completion
from ..output.logprobs import fetch_sampled
from .runner import GenericRunner

log = logging.getLogger(__name__)


@dataclass(eq=False)
class GenericSequence:
    number: int
    request: Request
    completion: Completion
    cancelled: threading.Event = field(default_factory=threading.Event)
    prompt: Prompt = field(default_factory=lambda: Prompt([], [], [], []))
    place_in_queue: int = 0

    @property
    def queue_key(self) -> QueueKey:
        return self.request.queue_key

    @property
    def output_ids(self) -> list[int]:
        return self.completion.ids


class StoppedError(Exception):
    """Leaves `generate` when the answer is complete."""

    def __init__(self, reason: FinishReason) -> None:
        self.reason = reason


class GenericEngine(BaseEngine):
    family: Generic

    def __init__(
        self, runner: GenericRunner, settings: Settings, loader: MediaLoader, emit: Callable[[int, Event], None]
    ) -> None:
        super().__init__(runner.family, runner.plan, runner.model.generation_config)
        self.runner, self.settings, self.loader, self.emit = runner, settings, loader, emit
        self.devices = runner.loaded.devices
        self.sequences: list[GenericSequence] = []  # the first is being answered
        self.busy_since: float | None = None  # when the block at hand began
        self._round_robin = RoundRobin()
        self._changed, self._closed = threading.Condition(), False

    # Called from any thread.

    def submit(self, number: int, request: Request) -> GenericSequence:
        completion = Completion(self, request, functools.partial(self.emit, number))
        sequence = GenericSequence(number, request, completion)
        with self._changed:
            if is_full(sequence.queue_key, self.sequences, 1 + self.settings.max_queue):
                self.emit(number, queue_full(self.settings.max_queue))
            else:
                self.sequences.append(sequence)
                self._take_turns(is_free=len(self.sequences) == 1)
                self._changed.notify()
        return sequence

    def cancel(self, number: int) -> None:
        with self._changed:
            for sequence in [sequence for sequence in self.sequences if sequence.number == number]:
                sequence.cancelled.set()
                if sequence is not self.sequences[0]:
                    self._retire(sequence, Reply(finish_reason="cancelled"))

    def forget(self, scopes: Container[str]) -> None:
        """This engine caches nothing."""

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for sequence in self.sequences:
                sequence.cancelled.set()
            self._changed.notify()

    def _take_turns(self, is_free: bool) -> None:
        """Puts those who wait in order, and tells them their places. If the model `is_free`, the first one gets it."""
        first = 0 if is_free else 1
        self.sequences[first:] = self._round_robin.in_order(self.sequences[first:])
        if is_free and self.sequences:
            self._round_robin.count_turn(self.sequences[0].queue_key)
        for place, sequence in enumerate(self.sequences[1:], start=1):
            if sequence.place_in_queue != place:
                sequence.place_in_queue = place
                self.emit(sequence.number, Progress("queue", place))

    def _retire(self, sequence: GenericSequence, ending: Reply | UserError) -> None:
        with self._changed:
            is_free = sequence is self.sequences[0]
            self.sequences.remove(sequence)
            self.emit(sequence.number, ending)
            self._take_turns(is_free)

    # Called only from the engine's thread.

    def run(self) -> None:
        """Until `close`. Raises after a CUDA fault."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.sequences or self._closed)
                if self._closed:
                    return
                sequence = self.sequences[0]
            ending: Reply | UserError
            try:
                ending = sequence.completion.finish(self._answer(sequence))
            except Exception as error:
                if memory.is_fault(error):
                    raise
                ending = self._explain(error)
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

    def _prepare(self, sequence: GenericSequence) -> Batch:
        request, shape = sequence.completion.prepare(), self.plan.shape
        generation = request.generation
        family, report = self.family.for_request(request), functools.partial(self.emit, sequence.number)
        room = Room(shape.context, shape.picture)
        if self.plan.on_cpu:
            room = Room(shape.context, shape.picture, CPU_FRAMES, CPU_PIXELS, on_cpu=True)
        messages = open_files(family, request, self.loader, sequence.cancelled, report)
        try:
            fitted = fit(family, messages, generation, room)
        except UserError as error:  # some processors cut even a small picture into many tiles
            if error.code != "context_length_exceeded" or not (untiled := family.untiled()):
                raise
            family, fitted = untiled, fit(untiled, messages, generation, room)

        def read(view: View) -> list[Clip]:
            with contextlib.closing(self.loader.frames(view, sequence.cancelled, report)) as frames:
                return [family.clip(view, list(frames))]

        inputs, counts = family.inputs([message.convert(read) for message in fitted.messages])
        if len(ids := inputs["input_ids"][0].tolist()) >= shape.context:
            raise too_long(len(ids), room)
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
        states = [sequence.completion.sampling]
        [sampled] = fetch_sampled(logits, sampler.sample(logits, states), states)()
        if reason := sequence.completion.add(sampled):
            raise StoppedError(reason)
        return sampled.token

    def _explain(self, error: Exception) -> UserError:
        traceback.clear_frames(error.__traceback__)  # they hold the request's tensors
        if isinstance(error, torch.OutOfMemoryError):
            torch.cuda.empty_cache()
            return memory.out_of_memory(error, self.devices)
        if isinstance(error, UserError):
            return error
        log.error("A request failed", exc_info=error)
        return UserError("The request failed inside the engine ({cause}).", "unavailable", cause=gist(error))
