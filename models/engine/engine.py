"""The engine's loop: admit requests, keep the cards fed, and collect what they finish.

One thread issues every step. It runs ahead of the cards and waits only for the oldest step in flight, so the first
card is at one chunk of a prompt while the second is at the one before. One decode step serves all who are answering.
"""

import contextlib
import functools
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..conversation import FinishReason, Progress, Request
from ..errors import queue_full
from ..families.recurrent import Recurrent
from ..media.fit.fitter import fit
from ..media.loader import MediaLoader
from ..placement.planner import feature_cache_bytes
from ..settings import Settings
from ..utils.i18n import Text
from ..utils.lru import Lru
from ..utils.slots import CancelledError
from . import memory
from .base import BaseEngine, Emit
from .features import Features, Prefetcher
from .output.logprobs import Sampled
from .prefix_cache import PrefixCache
from .runner import ModelRunner
from .scheduler import Scheduler
from .sequence import Sequence
from .spare import MEASURE_SECONDS, SpareMemory, planned_capacity


@dataclass
class Step:
    """Work that the cards have been given."""

    kind: Literal["encode", "prefill", "decode"]
    rows: dict[Sequence, int]  # the sequences that still want its result, each with its place in the batch
    wait: Callable[[], Any]
    gives_tokens: bool = False


class Engine(BaseEngine):
    def __init__(self, runner: ModelRunner, settings: Settings, loader: MediaLoader, emit: Emit) -> None:
        defaults, self.runner = runner.family.generator(runner.model).generation_config, runner
        super().__init__(runner.family, runner.plan, defaults, settings, loader, emit)
        self.shape, self.devices = runner.plan.shape, runner.loaded.devices
        # Where a chunk begins changes the rounding. With --max-batch 1, others' caches must not move that.
        block = self.shape.chunk if self.shape.batch == 1 and not runner.layout.recurrent else 1
        self.prefix_cache = PrefixCache(planned_capacity(self.plan), runner.new_cache, self.family.causal, block)
        self.spare = SpareMemory(self.prefix_cache, self.plan, self.devices, settings)
        self.scheduler: Scheduler[Sequence] = Scheduler(self.prefix_cache, self.shape.batch, burst=runner.stages)
        self.feature_cache: Lru[Features] = Lru(feature_cache_bytes(self.plan.footprint, self.shape))
        self.depth = 1 if self.plan.on_cpu else runner.stages + 1  # the most steps in flight that give no tokens
        self.in_flight: deque[Step] = deque()
        self.sequences: dict[int, Sequence] = {}
        self.inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    # Called from any thread.

    def submit(self, number: int, request: Request) -> Sequence:
        start = None if self.family.causal else self.defaults.decoder_start_token_id or 0
        sequence = Sequence(number, request, self.new_completion(number, request), start)
        self.sequences[number] = sequence
        self._prepare_in_thread(sequence, self.shape.context)
        return sequence

    def cancel(self, number: int) -> None:
        if sequence := self.sequences.get(number):
            sequence.cancelled.set()
            self.inbox.put(functools.partial(self._finish, sequence, "cancelled"))

    def forget(self, scopes: Container[str]) -> None:
        """Ends these conversations' or users' requests, and drops what is cached for them."""

        def forget() -> None:
            for sequence in [one for one in list(self.sequences.values()) if one.request.sender.is_among(scopes)]:
                sequence.cancelled.set()
                self._finish(sequence, "cancelled")
            self.prefix_cache.forget(scopes)
            self.feature_cache.discard(lambda features: features.sender.is_among(scopes))

        self.inbox.put(forget)

    def close(self) -> None:
        self.inbox.put(None)

    def _prepare_in_thread(self, sequence: Sequence, context: int) -> None:
        """Opening files and tokenizing take time that the cards should not have to wait for."""

        def prepare() -> None:
            try:
                request = sequence.completion.prepare()
                messages, room = (
                    self.open_files(sequence, request),
                    self.room(context, sequence.piece(self.shape.picture)),
                )
                family = self.family.for_request(request)
                prompt = fit(family, messages, request.generation, room)
                prompt.notes += family.request_notes(request)
                positions = self.family.positions(self.runner.model, prompt.ids, prompt.views)
                sequence.begin(family, prompt, positions)
                if isinstance(family, Recurrent):
                    sequence.snapshot_at = len(prompt.ids) - family.generation_prompt_length()
                self.inbox.put(functools.partial(self._enqueue, sequence))
            except CancelledError:
                pass
            except Exception as error:
                self.inbox.put(functools.partial(self._fail, sequence, sequence.out_of_memory or error))

        threading.Thread(target=prepare, daemon=True).start()

    # Called only from the engine's thread.

    @torch.inference_mode()
    def run(self) -> None:
        """Until `close`. Raises after a CUDA fault."""
        idle = False
        while True:
            self.busy_since = None
            with contextlib.suppress(queue.Empty):
                command = self.inbox.get(idle, MEASURE_SECONDS if idle and self.spare.in_use else None)
                while command:
                    command()
                    command = self.inbox.get_nowait()
                return
            self.busy_since = time.monotonic()
            if not self.sequences:
                self.spare.reset()
            self.spare.follow()
            self._admit()
            idle = not (self._issue() or self._collect())

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.number in self.sequences:
            self.scheduler.waiting.append(sequence)
            self.spare.follow(at_once=True)
            self._admit()
            if self.scheduler.is_past_the_queue(sequence, self.settings.max_queue):
                self._fail(sequence, queue_full(self.settings.max_queue))

    def _admit(self) -> None:
        while sequence := self.scheduler.next_to_admit():
            with self._on_behalf_of(sequence):
                self.scheduler.admit(sequence)
                assert sequence.slot
                sequence.slot.sender = sequence.request.sender
                if not sequence.num_output_tokens:
                    sequence.num_cached_tokens = sequence.num_computed_tokens
                self._gather_features(sequence)
        self.tell_places(self.scheduler.waiting)

    def _gather_features(self, sequence: Sequence) -> None:
        """Find the features that the KV cache does not cover in the feature cache, or else start reading the files."""
        for view, places in zip(sequence.prompt.views, sequence.places, strict=True):
            if places[-1] >= sequence.num_computed_tokens and view.key not in sequence.features:
                features = self.feature_cache.get(sequence.feature_key(view)) or Features()
                sequence.features[view.key], features.sender = features, sequence.request.sender
                if not features.pieces:
                    sequence.unencoded.append(view)
        if sequence.unencoded:
            sequence.prefetcher = Prefetcher(
                self.family,
                self.loader,
                list(sequence.unencoded),
                sequence.piece(self.shape.picture),
                lambda: self.inbox.put(lambda: None),
                functools.partial(self.emit, sequence.number),
            )

    def _chunk_end(self, sequence: Sequence) -> int:
        chunk = sequence.piece(self.shape.chunk) if self.family.causal else self.shape.chunk
        return min(sequence.prefill_end, sequence.num_computed_tokens + chunk)

    def _issue(self) -> bool:
        """One decode step, each prompt's last chunk, and one step of a long prompt or a video if its turn has come."""
        before, running = len(self.in_flight), self.scheduler.running
        if not any(step.kind == "decode" for step in self.in_flight):
            self._decode()
        for sequence in list(running):
            can_prefill = sequence.slot and sequence.is_prefilling and not sequence.unencoded
            if can_prefill and self._chunk_end(sequence) == sequence.prefill_end:
                self._prefill(sequence)
        if sum(not step.gives_tokens for step in self.in_flight) < self.depth:
            ready = [s for s in running if s.is_prefilling and (not s.prefetcher or s.prefetcher.ready)]
            is_watched = any(not s.is_prefilling and not s.request.low_priority for s in running)
            if chosen := self.scheduler.next_long_prefill(ready, is_watched):
                self._encode(chosen) if chosen.unencoded else self._prefill(chosen)
                return True
        return len(self.in_flight) > before

    def _encode(self, sequence: Sequence) -> None:
        assert sequence.prefetcher
        view, encoder = sequence.unencoded[0], self.runner.encoder
        features = sequence.features[view.key]
        with self._on_behalf_of(sequence):
            wait = encoder.encode(sequence.prefetcher.take(), features, first_tower_only=bool(sequence.out_of_memory))
            self.in_flight.append(Step("encode", {sequence: 0}, wait))
            self.emit(sequence.number, Progress("encode", features.tokens, view.tokens))
            if features.tokens >= view.tokens:
                for step in (
                    self.in_flight if encoder.can_overflow else ()
                ):  # nothing reads them before they are checked
                    if step.kind == "encode" and sequence in step.rows:
                        step.wait()
                self.feature_cache.put(sequence.feature_key(sequence.unencoded.pop(0)), features, features.bytes)
                sequence.prefetcher = sequence.prefetcher if sequence.unencoded else None

    def _prefill(self, sequence: Sequence) -> None:
        end = self._chunk_end(sequence)
        if sequence.num_computed_tokens < sequence.snapshot_at:
            end = min(end, sequence.snapshot_at)
        if not sequence.num_output_tokens:
            self.emit(sequence.number, Progress("prompt", sequence.num_computed_tokens, sequence.prefill_end))
        with self._on_behalf_of(sequence):
            wait = self.runner.prefill(sequence, end)
            self.in_flight.append(Step("prefill", {sequence: 0}, wait, gives_tokens=end == sequence.num_tokens))

    def _decode(self) -> None:
        for sequence in [sequence for sequence in self.scheduler.running if sequence.can_decode]:
            with self._on_behalf_of(sequence):
                while newest := self.scheduler.make_room(sequence):
                    self._preempt(newest)
        if batch := [s for s in self.scheduler.running if s.can_decode and not s.cancelled.is_set()]:
            self.scheduler.count_decode()
            with self._on_behalf_of(*batch):
                rows = {sequence: row for row, sequence in enumerate(batch)}
                self.in_flight.append(Step("decode", rows, self.runner.decode(batch), gives_tokens=True))

    def _collect(self) -> bool:
        """Wait for the oldest step, if anything depends on that. Returns whether there is more to do at once."""
        if len(self.in_flight) < self.depth and not any(step.gives_tokens for step in self.in_flight):
            return bool(self.scheduler.next_to_admit()) or any(s.can_decode for s in self.scheduler.running)
        step, result = self.in_flight.popleft(), None
        with self._on_behalf_of(*step.rows):
            result = step.wait()
        for sequence, row in step.rows.items() if step.gives_tokens else ():
            if sequence.slot and result is None:  # the step failed for another's sake, so this token runs again
                sequence.slot.cache.length -= 1
            elif result and sequence.num_computed_tokens == sequence.num_tokens:
                with self._on_behalf_of(sequence):
                    self._append(sequence, result[row])
        return True

    def _append(self, sequence: Sequence, sampled: Sampled) -> None:
        reason = sequence.completion.add(sampled)
        sequence.append(sampled.token)
        if reason:
            self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        if any(features.overflowed for features in sequence.features.values()):
            sequence.notes.append(Text("The vision tower overflowed in float16, so it was run again in float32."))
        read = sequence.num_computed_tokens
        if self._retire(sequence):
            reply = sequence.completion.finish(reason)
            reply.prompt_tokens = reply.prompt_tokens if reply.completion_tokens else min(read, reply.prompt_tokens)
            reply.cached_tokens = sequence.num_cached_tokens
            reply.notes += sequence.notes
            self.emit(sequence.number, reply)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        error = self.explain(error)
        if self._retire(sequence, keep_cache=error.code != "unavailable"):
            self.emit(sequence.number, error)

    def _retire(self, sequence: Sequence, keep_cache: bool = True) -> bool:
        self._stop_running(sequence, keep_cache)
        return self.sequences.pop(sequence.number, None) is not None

    def _preempt(self, sequence: Sequence, keep_cache: bool = True) -> None:
        self._stop_running(sequence, keep_cache)
        self.scheduler.requeue(sequence)

    def _stop_running(self, sequence: Sequence, keep_cache: bool) -> None:
        """A decode step is waited for even if nobody wants it, since the next one writes to the same buffers."""
        self.scheduler.remove(sequence, keep_cache)
        sequence.drop_features()
        for step in self.in_flight:
            step.rows.pop(sequence, None)
        self.in_flight = deque(step for step in self.in_flight if step.rows or step.kind == "decode")

    @contextlib.contextmanager
    def _on_behalf_of(self, *sequences: Sequence) -> Iterator[None]:
        """Whatever goes wrong inside costs only these requests, short of a CUDA fault."""
        try:
            yield
        except Exception as error:
            if memory.is_fault(error):
                raise
            self.runner.synchronize()  # a step that stopped halfway may have copies under way
            if sequences and isinstance(error, torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
                self._recover_memory(sequences, error)
            else:
                for sequence in sequences:
                    self._fail(sequence, error)

    def _recover_memory(self, batch: tuple[Sequence, ...], error: Exception) -> None:
        """Caches beyond the planned context are given up first. Only within it is the newest tried again with less."""
        sequence, uses_spare = batch[-1], self.spare.in_use
        if uses_spare:
            self.spare.back_off()
        self._stop_running(sequence, keep_cache=False)
        for other in batch[-2::-1] if self.runner.layout.recurrent else ():  # the step left their states half changed
            self._preempt(other, keep_cache=False)
        while not self.prefix_cache.can_allocate(0, 0):
            self._preempt(self.scheduler.running[-1], keep_cache=False)
        self.prefix_cache.clear()
        torch.cuda.empty_cache()
        if uses_spare:
            self.scheduler.requeue(sequence)
            return
        refusal = memory.out_of_memory(error, self.devices)
        if sequence.out_of_memory:
            self._fail(sequence, refusal)
            return
        sequence.out_of_memory = refusal
        sequence.notes.append(
            Text("A card ran out of memory, so the caches were freed and the request was tried again with less.")
        )
        if sequence.num_output_tokens or not sequence.prompt.views:
            self.scheduler.requeue(sequence)
        else:
            fitting = memory.tokens_that_fit(self.plan, self.devices)
            self._prepare_in_thread(sequence, max(1, min(self.shape.context // 2, fitting)))
