"""The engine's loop: admit requests, keep the cards fed, and collect what they finish.

One thread issues every step. It runs ahead of the cards and waits only for the oldest step in flight, so the first
card is at one chunk of a prompt, or one group of answers, while the second is at the one before. A video's chunks begin
while its later frames are still being decoded.
"""

import contextlib
import functools
import itertools
import math
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..conversation import Progress, Request
from ..errors import queue_full
from ..hardware.allocator import release_cached_memory
from ..hardware.cards import Place
from ..media.loader import MediaLoader
from ..notes import Note
from ..placement.planner import feature_cache_bytes
from ..results import FinishReason
from ..settings import Generation, Settings
from ..utils.slots import CancelledError
from . import memory
from .base import BaseEngine, Emit
from .drafts.drafting import Drafting
from .drafts.lookup import PREDICTION
from .drafts.verification import issue_verification
from .feature_cache import FeatureCache
from .features import FrameReader
from .groups import Pipeline
from .output.logprobs import Sampled
from .output.sampler import SamplingState
from .prefix_cache import PrefixCache
from .runner import ModelRunner
from .scheduler import Scheduler, pack
from .sequence import Sequence, question_start
from .spare import MEASURE_SECONDS, SpareMemory, planned_capacity

StepKind = Literal["encode", "prefill", "decode"]
UNWANTED = SamplingState(Generation(temperature=0), penalty=1, seed=0, seen=set())  # for a row whose answer has ended


@dataclass
class Step:
    """Work that the cards have been given."""

    kind: StepKind
    # The sequences that still want its result, each with its place in the batch or, for a tower, in its own prompt.
    rows: dict[Sequence, int]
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
        self.feature_cache = FeatureCache(feature_cache_bytes(self.plan.footprint, self.shape))
        # The most steps of each kind in flight that give no tokens.
        self.depths: dict[StepKind, int] = {"encode": runner.encoder.width + 1, "prefill": runner.stages + 1}
        if self.plan.on_cpu:
            self.depths = dict.fromkeys(self.depths, 1)
        self.pipeline, self._step_numbers = Pipeline.of(self.plan), itertools.count(1)
        self.drafting = Drafting(runner, loader) if self.shape.drafts else None
        self.in_flight: deque[Step] = deque()
        self._unread: deque[tuple[Sequence, Sampled]] = deque()  # tokens that have not become text yet
        self.sequences: dict[int, Sequence] = {}
        self._promoted: set[str] = set()  # the drafts whose questions have been sent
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

    def allow(self, allowance: dict[Place, int]) -> None:
        """Sets the most that counts as free on the cards that other models share."""
        self.inbox.put(functools.partial(self.spare.allow, allowance))

    def promote(self, draft: str) -> None:
        """The prefetch for this draft, whether it has come yet or not, now runs as any request does."""
        self.inbox.put(functools.partial(self._promoted.add, draft))

    def forget(self, scopes: Container[str]) -> None:
        """Ends these conversations' or users' requests, and drops what is cached for them."""

        def forget() -> None:
            for sequence in [one for one in list(self.sequences.values()) if one.request.sender.is_among(scopes)]:
                sequence.cancelled.set()
                self._finish(sequence, "cancelled")
            self._promoted = {draft for draft in self._promoted if draft not in scopes}
            self.prefix_cache.forget(scopes)
            self.feature_cache.forget(scopes)
            if self.drafting:
                self.drafting.forget(scopes)

        self.inbox.put(forget)

    def close(self) -> None:
        self.inbox.put(None)

    def _prepare_in_thread(self, sequence: Sequence, context: int) -> None:
        """Opening files and tokenizing take time that the cards should not have to wait for."""

        def prepare() -> None:
            try:
                room = self.room(context, sequence.piece(self.shape.picture))
                request, family, prompt = self.fit_request(sequence, room)
                prompt.notes += family.request_notes(request)
                positions = self.family.positions(self.runner.model, prompt.ids, prompt.views)
                sequence.begin(family, prompt, positions)
                if self.drafting and not request.is_prefetch:
                    sequence.speculation = self.drafting.for_sequence(sequence)
                if request.pauses_at_question and self.prefix_cache.reusable:
                    sequence.question_at = question_start(family, prompt, request)
                self.inbox.put(functools.partial(self._enqueue, sequence))
            except CancelledError:
                pass
            except Exception as error:
                self.inbox.put(functools.partial(self._fail, sequence, sequence.out_of_memory or error))

        threading.Thread(target=prepare, daemon=True).start()

    # Called only from the engine's thread.

    @torch.inference_mode()
    def run(self) -> None:
        """Serves requests until `close` is called. Raises after a CUDA fault."""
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
            self._follow_prefetches()
            self._admit()
            idle = not (self._issue() or self._collect())

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.number not in self.sequences:
            return
        self.spare.follow(at_once=True)
        if not sequence.request.is_prefetch:
            self._follow_prefetches()
            self.scheduler.waiting.append(sequence)
            self._admit()
            if self.scheduler.is_past_the_queue(sequence, self.settings.max_queue):
                self._fail(sequence, queue_full(self.settings.max_queue))
        elif any(view.detail for view in sequence.prompt.views):  # even the features depend on the question
            self._finish(sequence, "stop")
        else:
            self.scheduler.prefetches.append(sequence)
            self.emit(sequence.number, Progress("queue", 1))

    def _follow_prefetches(self) -> None:
        """One prefetch runs at a time, and only while there is no other request. It keeps its work while it waits."""
        scheduler = self.scheduler
        for one in (*scheduler.running, *scheduler.prefetches):
            if one.gives_way and one.request.sender.draft in self._promoted:
                one.is_promoted = True
                scheduler.remove(one)
                scheduler.requeue(one)
        for one in [one for one in scheduler.running if one.is_prefetched]:
            if one.is_promoted or not any(one in step.rows for step in self.in_flight):
                self._finish(one, "stop")
        if not all(one.gives_way for one in list(self.sequences.values())):
            for one in [one for one in scheduler.running if one.gives_way]:
                scheduler.suspend(one)
                self.emit(one.number, Progress("queue", 1))
        elif scheduler.prefetches and not scheduler.running:
            with self._on_behalf_of(one := scheduler.prefetches[0]):
                scheduler.admit_prefetch(one, one.question_at, one.request.sender)
                self._gather_features(one)

    def _admit(self) -> None:
        while sequence := self.scheduler.next_to_admit():
            with self._on_behalf_of(sequence):
                self.scheduler.admit(sequence, sequence.request.sender)
                self._gather_features(sequence)
        self.tell_places(self.scheduler.waiting)

    def _gather_features(self, sequence: Sequence) -> None:
        """Starts reading the files whose features no cache has."""
        self.feature_cache.supply(sequence)
        if sequence.unencoded and not sequence.reader:
            sequence.reader = FrameReader(
                self.family,
                self.loader,
                list(sequence.unencoded),
                sequence.piece(self.shape.picture),
                lambda: self.inbox.put(lambda: None),
                functools.partial(self.emit, sequence.number),
                is_background=sequence.request.is_prefetch,
            )

    def _chunk_end(self, sequence: Sequence) -> int:
        chunk = sequence.piece(self.shape.chunk) if self.family.causal else self.shape.chunk
        return min(sequence.prefill_end, sequence.num_computed_tokens + chunk)

    def _step_end(self, sequence: Sequence) -> int:
        """A chunk pauses where a recurrent state is to be saved, and where a prefetch would have ended."""
        pauses = (sequence.snapshot_at, sequence.question_at)
        return min([self._chunk_end(sequence), *(at for at in pauses if at > sequence.num_computed_tokens)])

    def _issue(self) -> bool:
        """Decode steps, each prompt's last chunk, and one step of a long prompt or a video if its turn has come."""
        before, running = len(self.in_flight), self.scheduler.running
        self._decode()
        self._prefill_together([one for one in running if self._is_at_last_chunk(one)])
        to_encode = [one for one in running if one.reader and one.reader.ready and not self._is_full("encode")]
        ready = [one for one in running if one in to_encode or self._has_inner_chunk(one)]
        is_watched = any(not one.is_prefilling and not one.request.low_priority for one in running)
        if chosen := self.scheduler.next_long_prefill(ready, is_watched):
            self._encode(chosen, to_encode) if chosen in to_encode else self._prefill([chosen])
            return True
        return len(self.in_flight) > before or any(map(self._is_at_last_chunk, running))

    def _is_full(self, kind: StepKind) -> bool:
        return sum(step.kind == kind and not step.gives_tokens for step in self.in_flight) >= self.depths[kind]

    def _is_at_last_chunk(self, sequence: Sequence) -> bool:
        is_left = sequence.num_computed_tokens < sequence.prefill_end
        return is_left and not sequence.unencoded and self._chunk_end(sequence) == sequence.prefill_end

    def _has_inner_chunk(self, sequence: Sequence) -> bool:
        """Whether a chunk other than its last can be issued now.

        A card runs its work in order, so frames that it is given wait behind the chunks that are on their way to it.
        So the towers keep ahead by as many chunks, or each chunk would wait for the one before to leave the cards.
        """
        end = self._chunk_end(sequence)
        if end == sequence.prefill_end or self._is_full("prefill"):
            return False
        return not sequence.unencoded or end + self.runner.tower_lead * self.shape.chunk <= sequence.encoded_end

    def _picture_tokens(self, sequence: Sequence) -> int | None:
        """Counts the tokens of a sequence's next picture, if that may share a pass through the tower."""
        if not (sequence.reader and sequence.may_share and sequence.unencoded[0].kind == "image"):
            return None
        return None if isinstance(batch := sequence.reader.peek(), Exception) else self.family.batch_tokens(batch)

    def _encode(self, chosen: Sequence, ready: list[Sequence]) -> None:
        """Encodes the chosen sequence's next batch, with as many others' pictures as the tower has room for."""
        sizes = {one: tokens for one in (chosen, *ready) if (tokens := self._picture_tokens(one))}
        sequences, encoder = pack(sizes, self.shape.picture)[0] if chosen in sizes else [chosen], self.runner.encoder
        if not chosen.features[chosen.unencoded[0].key].pieces and all(s.kind != "encode" for s in self.in_flight):
            encoder.note_idle()
            self.emit(chosen.number, Progress("encode", 0, chosen.unencoded[0].tokens))
        waits = []
        with self._on_behalf_of(*sequences, can_part=True):
            places = {one: one.encoded_end for one in sequences}
            waits = encoder.encode([one.next_to_encode() for one in sequences], bool(chosen.out_of_memory))
            self.in_flight.append(Step("encode", places, lambda: [wait() for wait in waits]))
        for sequence in (one for one in sequences if waits and one.reader):
            with self._on_behalf_of(sequence):
                self._note_encoded(sequence)

    def _note_encoded(self, sequence: Sequence) -> None:
        assert sequence.reader
        sequence.reader.advance()
        view = sequence.unencoded[0]
        features = sequence.features[view.key]
        self.emit(sequence.number, Progress("encode", features.tokens, view.tokens))
        if features.tokens >= view.tokens:
            self._check_features(sequence, sequence.num_tokens)
            self.feature_cache.keep(sequence, sequence.unencoded.pop(0))
            sequence.reader = sequence.reader if sequence.unencoded else None

    def _check_features(self, sequence: Sequence, end: int) -> None:
        """Waits until the features before a token have been checked for overflow, which float16 needs."""
        for step in self.in_flight if self.runner.encoder.can_overflow else ():
            if step.kind == "encode" and step.rows.get(sequence, end) < end:
                step.wait()

    def _prefill_together(self, sequences: list[Sequence]) -> None:
        """Short prompts share a step, up to a chunk's length. All of a step's rows get a token from it, or none do."""
        by_kind: dict[bool, dict[Sequence, int]] = {False: {}, True: {}}
        for one in sequences:
            end, shares = self._step_end(one), one.may_share and self.family.shares_prefill
            by_kind[end == one.num_tokens][one] = end - one.num_computed_tokens if shares else self.shape.chunk
        for step in (step for sizes in by_kind.values() for step in pack(sizes, self.shape.chunk)):
            if step := [one for one in step if one.slot]:  # a failure of an earlier step may have preempted some
                self._prefill(step)

    def _prefill(self, sequences: list[Sequence]) -> None:
        chunks = {one: self._step_end(one) for one in sequences}
        for one in (one for one in sequences if not one.num_output_tokens and not one.unencoded):
            self.emit(one.number, Progress("prompt", one.num_computed_tokens, one.prefill_end))
        with self._on_behalf_of(*sequences, can_part=True):
            for one, end in chunks.items():
                self._check_features(one, end)
            wait, gives_tokens = self.runner.prefill(chunks), chunks[sequences[0]] == sequences[0].num_tokens
            self.in_flight.append(Step("prefill", _numbered(sequences), wait, gives_tokens))

    def _decode(self) -> None:
        """Issues a step for each group that is free."""
        while group := self._next_group():
            self.scheduler.count_decode(len(group), sum(not one.is_prefilling for one in self.scheduler.running))
            if self._verify_a_draft(group[0]):
                return
            hidden, wait = None, None
            with self._on_behalf_of(*group):
                hidden = self.runner.decode(group)
            self._read_tokens()  # while the cards work. The sampler needs that done, for grammars and penalties
            if hidden is None:
                return
            # An encoder-decoder model that was preempted decodes its answer so far again, and wants no token for that.
            if not (rows := {one: row for one, row in _numbered(group).items() if one.slot and not one.can_decode}):
                continue
            with self._on_behalf_of(*rows):
                wait = self.runner.sample(hidden, [one.sampling if one in rows else UNWANTED for one in group])
                self.in_flight.append(Step("decode", rows, wait, gives_tokens=True))
            if wait is None:
                _run_again(rows)
                return

    def _verify_a_draft(self, sequence: Sequence) -> bool:
        """Issues a step that checks a draft, if one is worth it. Returns False if a plain step is to be issued instead.

        Only a request that has the model to itself drafts. Several fill a step's rows without guessing.
        """
        if not sequence.speculation or len(self.scheduler.running) > 1:
            return False
        if sequence.completion.has_grammar:  # what it forces depends on the latest token
            self._read_tokens()
        is_plain = False
        with self._on_behalf_of(sequence):
            check = issue_verification(self.runner, sequence, self._read_token) if sequence.slot else None
            is_plain = bool(sequence.slot) and check is None
            if check:
                self.in_flight.append(Step("decode", {sequence: 0}, check, gives_tokens=True))
        if not is_plain:
            self._read_tokens()
        return not is_plain

    def _next_group(self) -> list[Sequence]:
        """Chooses the sequences that have waited longest, and makes room in their caches for one more token."""
        answering = [one for one in self.scheduler.running if not one.is_prefilling]
        groups = self.pipeline.groups(len(answering), sum(one.num_tokens for one in answering))
        if sum(step.kind == "decode" for step in self.in_flight) >= groups:
            return []
        for sequence in (one for one in answering if one.can_decode):
            with self._on_behalf_of(sequence):
                while newest := self.scheduler.make_room(sequence):
                    self._preempt(newest)
        ready = [one for one in answering if one.slot and one.can_decode and not one.cancelled.is_set()]
        first = set(sorted(ready, key=lambda one: one.last_step)[: math.ceil(len(answering) / groups)])
        number = next(self._step_numbers)
        for one in first:
            one.last_step = number
        return [one for one in ready if one in first]

    def _collect(self) -> bool:
        """Waits for the oldest step, if anything depends on that. Returns whether there is more to do at once."""
        running = self.scheduler.running
        is_awaited = any(step.gives_tokens or any(one.is_prefetched for one in step.rows) for step in self.in_flight)
        if not is_awaited and not any(map(self._is_full, self.depths)):
            return bool(self.scheduler.next_to_admit()) or any(s.can_decode or s.is_prefetched for s in running)
        step, result = self.in_flight.popleft(), None
        with self._on_behalf_of(*step.rows):
            result = step.wait()
        if step.gives_tokens and result is None:
            _run_again(step.rows)
        elif step.gives_tokens:
            tokens = {one: result[row] for one, row in step.rows.items() if one.slot}
            self._take_tokens(tokens, step.kind == "decode")
        return True

    def _take_tokens(self, tokens: dict[Sequence, Sampled], may_run_ahead: bool) -> None:
        """The next step is issued before they become text, so that the cards do not wait for the host.

        That is not done for a first token, which someone is waiting for, nor on a CPU, where issuing is computing.
        """
        for sequence, sampled in tokens.items():
            sequence.append(sampled.token)
            if sequence.completion.surely_ends_with(sampled.token):
                self._read_token(sequence, sampled)
            else:
                self._unread.append((sequence, sampled))
        if may_run_ahead and "cpu" not in self.plan.assignment.values():
            self._decode()
        self._read_tokens()

    def _read_tokens(self) -> None:
        while self._unread:
            self._read_token(*self._unread.popleft())

    def _read_token(self, sequence: Sequence, sampled: Sampled) -> None:
        """Sends a token's text, and ends the answer at a stop. A token that is sampled after that is dropped."""
        with self._on_behalf_of(sequence):
            if sequence.number in self.sequences and (reason := sequence.completion.add(sampled)):
                self._finish(sequence, reason)

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        if any(features.overflowed for features in sequence.features.values()):
            sequence.notes.append(
                Note("The vision tower overflowed in float16, so it was run again in float32.", "tower_overflowed")
            )
        read = sequence.num_computed_tokens
        if self._retire(sequence):
            reply = sequence.completion.finish(reason)
            reply.prompt_tokens = reply.prompt_tokens if reply.completion_tokens else min(read, reply.prompt_tokens)
            reply.cached_tokens = sequence.num_cached_tokens
            reply.notes += sequence.notes
            if speculation := sequence.speculation:
                reply.drafted_tokens, reply.accepted_tokens = speculation.counts()
                reply.prediction_tokens = speculation.counts(PREDICTION)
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
        self.scheduler.remove(sequence, keep_cache)
        sequence.drop_features()
        if sequence.speculation:
            sequence.speculation.close()
        for step in self.in_flight:
            step.rows.pop(sequence, None)
        self.in_flight = deque(step for step in self.in_flight if step.rows)

    @contextlib.contextmanager
    def _on_behalf_of(self, *sequences: Sequence, can_part: bool = False) -> Iterator[None]:
        """Whatever goes wrong inside costs only these requests, short of a CUDA fault.

        With `can_part`, several that fail together are first tried one by one.
        """
        try:
            yield
        except Exception as error:
            if memory.is_fault(error):
                raise
            self.runner.synchronize()  # a step that stopped halfway may have copies under way
            if can_part and len(sequences) > 1:
                for sequence in sequences:
                    sequence.runs_alone = True
                    if self.runner.layout.recurrent:  # the step may have left its state half changed
                        self._preempt(sequence, keep_cache=False)
            elif sequences and isinstance(error, torch.OutOfMemoryError):
                traceback.clear_frames(error.__traceback__)  # they hold the failed step's tensors
                self._recover_memory(sequences, error)
            else:
                for sequence in sequences:
                    self._fail(sequence, error)

    def _recover_memory(self, batch: tuple[Sequence, ...], error: Exception) -> None:
        """Caches beyond the planned context are given up first. Only within it is the newest tried again with less."""
        sequence, uses_spare = batch[-1], self.spare.in_use
        if sequence.request.is_prefetch:  # nobody's cache is given up for its sake
            self._fail(sequence, memory.out_of_memory(error, self.devices))
            return
        if uses_spare:
            self.spare.back_off()
        self._stop_running(sequence, keep_cache=False)
        for other in batch[-2::-1] if self.runner.layout.recurrent else ():  # the step left their states half changed
            self._preempt(other, keep_cache=False)
        while not self.prefix_cache.can_allocate(0, 0):
            self._preempt(self.scheduler.running[-1], keep_cache=False)
        self.prefix_cache.clear()
        release_cached_memory()
        if uses_spare:
            self.scheduler.requeue(sequence)
            return
        refusal = memory.out_of_memory(error, self.devices)
        if sequence.out_of_memory:
            self._fail(sequence, refusal)
            return
        sequence.out_of_memory = refusal
        sequence.notes.append(
            Note(
                "A card ran out of memory, so the caches were freed and the request was tried again with less.",
                "out_of_memory",
            )
        )
        if sequence.num_output_tokens or not sequence.prompt.views:
            self.scheduler.requeue(sequence)
        else:
            fitting = memory.tokens_that_fit(self.plan, self.devices)
            self._prepare_in_thread(sequence, max(1, min(self.shape.context // 2, fitting)))


def _numbered(sequences: list[Sequence]) -> dict[Sequence, int]:
    return {sequence: row for row, sequence in enumerate(sequences)}


def _run_again(rows: Iterable[Sequence]) -> None:
    """After a step has failed for the sake of one of its rows, the others' tokens go through the model again."""
    for sequence in rows:
        if sequence.slot:
            sequence.cache.length -= 1
