"""The engine for a model without a family: a queue, and one request at a time."""

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...conversation import Message, Progress, Request
from ...errors import UserError, queue_full
from ...families.generic import Clip, Generic
from ...hardware.allocator import release_cached_memory
from ...hardware.cards import Place
from ...media.fit.fitter import Prompt, Room, too_long
from ...media.loader import MediaLoader
from ...media.source import Media, View
from ...placement.planner import feature_cache_bytes
from ...results import FinishReason, Reply
from ...settings import Settings
from ...utils.fair_queue import FairQueue
from ...utils.lru import Lru
from ...utils.slots import CancelledError
from .. import memory
from ..base import BaseEngine, BaseSequence, Emit
from ..output.logprobs import choose
from .proof import FOLLOW_UP, opening_of
from .reuse import Prepared
from .runner import GenericRunner


class StoppedError(Exception):
    """Leaves `generate` when the answer is complete."""

    def __init__(self, reason: FinishReason) -> None:
        self.reason = reason


@dataclass(eq=False)
class GenericSequence(BaseSequence):
    fitted: tuple[Request, Generic, Prompt] | None = None  # once its files have been fitted
    cached_tokens: int = 0

    def is_among(self, scopes: Container[str]) -> bool:
        return self.request.sender.is_among(scopes)


class GenericEngine(BaseEngine):
    family: Generic

    def __init__(self, runner: GenericRunner, settings: Settings, loader: MediaLoader, emit: Emit) -> None:
        super().__init__(runner.family, runner.plan, runner.model.generation_config, settings, loader, emit)
        self.runner, self.devices = runner, runner.loaded.devices
        self.fitting: list[GenericSequence] = []  # those that wait for their files to be opened or scored
        self.waiting = FairQueue[GenericSequence]()
        self.running: list[GenericSequence] = []  # at most one
        self.prepared = Lru[Prepared](feature_cache_bytes(self.plan.footprint, self.plan.shape))  # by their media
        self._changed, self._closed = threading.Condition(), False
        self._forgotten: list[Container[str]] = []  # the scopes whose caches the engine's thread is yet to drop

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
        """A prefetch ends once it is fitted, since the one cache belongs to the latest question."""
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

    def allow(self, allowance: dict[Place, int]) -> None:
        """It keeps no more caches than its plan counts."""

    def promote(self, draft: str) -> None:
        """No prefetch waits here."""

    def forget(self, scopes: Container[str]) -> None:
        """Ends these conversations' or users' requests, and drops what is cached for them."""
        with self._changed:
            for sequence in [one for one in (*self.running, *self.waiting, *self.fitting) if one.is_among(scopes)]:
                self.cancel(sequence.number)
            self._forgotten.append(scopes)
            self._changed.notify()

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
                self._changed.wait_for(lambda: self.running or self._closed or self._forgotten)
                if self._closed:
                    return
                while self._forgotten:
                    self._drop_caches(self._forgotten.pop())
                if not self.running:
                    continue
                [sequence] = self.running
            ending: Reply | UserError
            try:
                ending = sequence.completion.finish(self._answer(sequence))
                ending.cached_tokens = sequence.cached_tokens
            except Exception as error:
                if memory.is_fault(error):
                    raise
                ending = self.explain(error)
            self.busy_since = None
            self._retire(sequence, ending)

    def _drop_caches(self, scopes: Container[str]) -> None:
        self.prepared.discard(lambda prompt: prompt.sender.is_among(scopes))
        if self.runner.kept and self.runner.kept.prompt.sender.is_among(scopes):
            self.runner.kept = None

    def _answer(self, sequence: GenericSequence) -> FinishReason:
        self.runner.on_block = functools.partial(self._check_in, sequence)
        try:
            prompt = self._prepare(sequence)
            self._check_in(sequence)
            forced = list(sequence.completion.forced_ids)
            tokens = len(forced) + sequence.completion.most_tokens
            self._generate(sequence, prompt, tokens, functools.partial(self._choose, sequence, forced))
        except CancelledError:
            return "cancelled"
        except StoppedError as stopped:
            return stopped.reason
        return "stop"  # by a rule of the checkpoint's generation config

    def _generate(
        self, sequence: GenericSequence, prompt: Prepared, tokens: int, choose: Callable[[Tensor], int]
    ) -> None:
        def report(done: int) -> None:
            self.emit(sequence.number, Progress("prompt", done, len(sequence.prompt.ids)))

        report(0)
        if not self.family.chunked:
            self.runner.generate(prompt.inputs, tokens, choose)
            return
        prompt = self.runner.with_features(prompt)
        if prompt.features:
            self.prepared.put((prompt.owner, prompt.views), prompt, prompt.features.bytes)
        prefill = self.runner.prefill_for(prompt, self.plan.shape.chunk, report)
        sequence.cached_tokens = prefill.start
        self.runner.generate_in_chunks(prefill, tokens, choose)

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

    def _process(self, sequence: GenericSequence, family: Generic, fitted: Prompt) -> Prepared:
        """Has the processor make the inputs, unless it has done so for the same media before."""
        request, report = sequence.request, functools.partial(self.emit, sequence.number)

        def read(view: View) -> list[Clip]:
            with contextlib.closing(self.loader.frames(view, sequence.cancelled, report)) as frames:
                return [family.clip(view, list(frames))]

        if not family.chunked:
            return Prepared(*family.inputs([message.convert(read) for message in fitted.messages]))
        unexpanded = family.unexpanded_ids(fitted.messages)
        opening = opening_of(unexpanded, family.unexpanded_ids([*fitted.messages, *FOLLOW_UP]))
        views = tuple(f"{view.key} {family.tiles}" for view in fitted.views)
        earlier = self.prepared.get((request.cache_owner, views))
        if not (prompt := earlier and earlier.with_text(family, unexpanded, opening)):
            inputs, counts = family.inputs([message.convert(read) for message in fitted.messages])
            prompt = Prepared(inputs, counts, unexpanded, views, opening)
        return replace(prompt, sender=request.sender, owner=request.cache_owner)

    def _prepare(self, sequence: GenericSequence) -> Prepared:
        request, family, fitted = sequence.fitted or self._fit(sequence)
        shape, prompt = self.plan.shape, self._process(sequence, family, fitted)
        if len(ids := prompt.ids) >= shape.context:
            raise too_long(len(ids), self.room(shape.context, shape.picture))
        shown = iter(family.as_shown(fitted.views, ids, prompt.counts))
        notes = fitted.notes + family.media_notes(fitted.messages[-1].attachments) + family.request_notes(request)
        sequence.prompt = Prompt(
            [message.convert(lambda _: [next(shown)]) for message in fitted.messages], ids, [], notes
        )
        sequence.completion.begin(family, sequence.prompt)
        return prompt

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
            self.runner.kept = None
            release_cached_memory()
            return memory.out_of_memory(error, self.devices)
        return super().explain(error)
