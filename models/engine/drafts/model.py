"""A smaller model as the drafter. It reads the same conversation with fewer frames, once the answer has begun."""

import logging
import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from ...conversation import Message
from ...errors import gist
from ...families.base import Batch, Family
from ...media.fit.budget import Bounds
from ...media.fit.fitter import Prompt
from ...media.loader import MediaLoader
from ...media.source import View
from ...placement.drafter import token_cost
from ...placement.plan import Plan
from .. import memory
from ..features import Features
from ..kv_cache import State
from ..output.completion import Completion, OutputModel
from ..output.sampler import NOT_FINITE, not_finite
from ..prefix_cache import PrefixCache, shared_length
from ..runner import ModelRunner
from ..sequence import Sequence
from ..spare import planned_capacity
from .base import Draft, Drafter
from .length import Calibration, Costs, is_worth_another, worth_checking

# It is shown a conversation's latest files alone, and on a CPU none. There one frame takes SmolVLM2-256M as long as
# 50 of its tokens, and makes 75% of its guesses at the 500M's descriptions right in place of 73%.
MOST_VIEWS, MOST_FRAMES, MOST_VIEW_TOKENS = 4, 8, 1024
HEAD_START = 4  # tokens that the model writes alone, while the drafter's frames are decoded
PATIENCE_SECONDS = 5  # for those frames, after that. The engine's thread is the one that waits
MOST_DECODED = 3  # unread tokens that go through one at a time. More are read as a prompt is
GROWTH = 256  # tokens by which its cache grows
SOURCE, PRIOR = "model", 0.8
log = logging.getLogger(__name__)


class SmallModel(OutputModel):
    """The loaded drafter, with the caches that it keeps between a conversation's turns."""

    def __init__(self, runner: ModelRunner, drafted_for: Plan, loader: MediaLoader) -> None:
        super().__init__(runner.family, runner.plan, runner.family.generator(runner.model).generation_config)
        self.runner, self.loader = runner, loader
        self.cost = token_cost(runner.plan, drafted_for)
        self.sees = self.family.sees == "everything" and not self.plan.on_cpu
        self.caches = PrefixCache(planned_capacity(runner.plan), runner.new_cache)

    def sequence_for(self, target: Sequence) -> Sequence | None:
        """The drafter's own form of a request's prompt, if its context has room for that."""
        request = replace(target.request, logprobs=0)
        family = self.family.for_request(request)
        messages = self._with_fewer_frames(target.prompt, target.completion.engine.family)
        prompt = Prompt(messages, *family.tokens(messages), notes=[])
        if len(prompt.ids) >= self.plan.shape.context:
            return None
        sequence = Sequence(target.number, request, Completion(self, request, lambda _: None))
        sequence.begin(family, prompt, family.positions(self.runner.model, prompt.ids, prompt.views))
        # With the model's own random numbers, it mostly draws the model's token where their odds are alike.
        sequence.sampling.seed = target.sampling.seed
        sequence.sampling.penalty = target.sampling.penalty
        return sequence

    def _with_fewer_frames(self, prompt: Prompt, made_for: Family) -> list[Message[View]]:
        shown = prompt.views[-MOST_VIEWS:] if self.sees else []
        tokens = min(MOST_VIEW_TOKENS, self.plan.shape.context // 2)
        sees_alike = len({(type(one), one.pixels_per_token, one.least_picture) for one in (self.family, made_for)}) == 1

        def smaller(view: View) -> list[View]:
            if view not in shown:
                return []
            if sees_alike and view.tokens <= min(tokens, self.plan.shape.picture) and len(view.frames) <= MOST_FRAMES:
                return [view]
            frames = min(len(view.frames), MOST_FRAMES) or None
            bounds = Bounds(tokens, self.plan.shape.picture, view.width * view.height, frames)
            return [self.family.view(view.media, bounds)]

        return [message.convert(smaller) for message in prompt.messages]

    def read(self, views: list[View], cancelled: threading.Event) -> dict[str, list[Batch]]:
        """Each view's frames, ready for the tower."""
        batches = {}
        for view in views:
            frames = list(self.loader.frames(view, cancelled, is_background=True))
            batches[view.key] = list(self.family.batches(view, iter(frames), self.plan.shape.picture))
        return batches


class ModelDrafter(Drafter):
    """Drafts for one request. If anything goes wrong, that request goes on without it."""

    chooses_length = True

    def __init__(self, model: SmallModel, target: Sequence, costs: Costs) -> None:
        self.model, self.runner, self.cost = model, model.runner, model.cost
        self._target, self._answer_start = target, target.num_tokens
        self._costs, self._calibration = costs, Calibration()
        self._first_guess: tuple[int, int, float] | None = None  # of the latest draft: its place, token and odds
        self._vocabulary = min(one.family.text.vocab_size for one in (model, target.completion.engine))
        self._has_given_up = False
        self._sequence: Sequence | None = None
        self._frames: Future[dict[str, list[Batch]]] | None = None
        self._states: dict[int, dict[int, State]] = {}  # the recurrent states before each drafted token, by its place

    def propose(self, tokens: list[int], most: int) -> Draft | None:
        if self._has_given_up:
            return None
        try:
            return self._propose(tokens[self._answer_start :], most)
        except Exception as error:
            if memory.is_fault(error):
                raise
            log.warning("The drafter failed, so an answer goes on without it (%s)", gist(error))
            self._has_given_up = True
            self.runner.synchronize()
            self.close(keep_cache=False)
            self.model.caches.clear()
            return None

    def close(self, keep_cache: bool = True) -> None:
        if (sequence := self._sequence) is None:
            return
        sequence.cancelled.set()
        if sequence.slot:
            self.model.caches.release(sequence.slot, keep_cache)
        self._sequence, self._frames, self._states = None, None, {}

    def _propose(self, answer: list[int], most: int) -> Draft | None:
        if (sequence := self._sequence or self._begin()) is None:
            self._has_given_up = True
            return None
        most = min(most, len(sequence.keys) - len(sequence.prompt.ids) - len(answer))
        if most < 1 or (self._frames and len(answer) < HEAD_START):
            return None
        if self._first_guess and self._first_guess[0] < len(answer):
            place, token, odds = self._first_guess
            self._calibration.score(odds, answer[place] == token)
        self._follow(sequence, answer)
        self._make_room(sequence, sequence.num_tokens + most)
        self._encode(sequence)
        self._catch_up(sequence)
        return Draft(self._draft(sequence, most), SOURCE, PRIOR)

    def _begin(self) -> Sequence | None:
        """Takes a cache, which may hold an earlier turn, and starts decoding the frames that it lacks."""
        caches = self.model.caches
        if not (sequence := self.model.sequence_for(self._target)):
            return None
        self._sequence = sequence
        sequence.slot = caches.allocate(
            sequence.keys, sequence.num_tokens, sequence.num_tokens, sequence.request.sender
        )
        views = zip(sequence.prompt.views, sequence.places, strict=True)
        if unread := [view for view, places in views if places[-1] >= sequence.num_computed_tokens]:
            pool = ThreadPoolExecutor(1)
            self._frames = pool.submit(self.model.read, unread, sequence.cancelled)
            pool.shutdown(wait=False)
        return sequence

    def _follow(self, sequence: Sequence, answer: list[int]) -> None:
        """Takes back the drafted tokens that the model did not write, and adds those that it did."""
        known = sequence.sampling.num_sampled
        start = len(sequence.prompt.ids) + known
        written = [self._shared(token) for token in answer[known:]]
        agreed = start + shared_length(np.array(sequence.token_ids[start:]), np.array(written[:-1]))
        if agreed < sequence.cache.length:
            sequence.cache.length = agreed
            sequence.cache.states = self._states[agreed]
        self._states = {}
        del sequence.token_ids[start:]
        for token in written:
            sequence.append(token)
            sequence.sampling.append(token)

    def _shared(self, token: int) -> int:
        """The rows by which one model's head is padded may lie beyond the other's embedding."""
        return token if token < self._vocabulary else 0

    def _make_room(self, sequence: Sequence, tokens: int) -> None:
        assert sequence.slot
        if tokens > sequence.cache.capacity:
            self.model.caches.grow(sequence.slot, min(tokens + GROWTH, len(sequence.keys)))

    def _encode(self, sequence: Sequence) -> None:
        for key, batches in self._frames.result(PATIENCE_SECONDS).items() if self._frames else ():
            sequence.features[key] = features = Features()
            for batch in batches:
                [wait] = self.runner.encoder.encode([(batch, features)], first_tower_only=True)
                wait()
        self._frames = None

    def _catch_up(self, sequence: Sequence) -> None:
        """Reads every token but the latest."""
        last = sequence.num_tokens - 1
        while (done := sequence.num_computed_tokens) < last:
            self.passes += 1
            if done >= len(sequence.prompt.ids) and last - done <= MOST_DECODED:
                self.runner.decode([sequence])
                continue
            end = min(last, done + self.model.plan.shape.chunk)
            self.runner.prefill({sequence: sequence.snapshot_at if done < sequence.snapshot_at < end else end})
        sequence.drop_features()

    def _draft(self, sequence: Sequence, most: int) -> list[int]:
        cache, real = sequence.cache, sequence.sampling
        sampling = replace(real, seen=set(real.seen), counts=real.counts.copy())
        draft, odds = list[int](), list[float]()
        while len(draft) < most and is_worth_another(odds, self._costs, self.cost):
            self.passes += 1
            if draft:
                self._states[cache.length] = {n: (a.clone(), b.clone()) for n, (a, b) in cache.states.items()}
            [sampled] = self.runner.sample(self.runner.decode([sequence]), [sampling])()
            if sampled.token == NOT_FINITE:
                raise not_finite(self.model.plan.dtype)
            token = self._shared(sampled.token)
            sequence.append(token)
            sampling.append(token)
            draft.append(token)
            own_odds = math.exp(sampled.logprobs[0][1])
            odds.append(self._calibration.corrected(own_odds))
            if len(draft) == 1:
                self._first_guess = real.num_sampled, token, own_odds
            if token in self.model.eos_ids:
                break
        return draft[: max(worth_checking(odds, self._costs), 0 if self._calibration.count else 1)]
