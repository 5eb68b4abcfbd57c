"""What both engines do with each sampled token, and the Reply that comes of it."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..conversation import Event, FinishReason, Reply, Request, TokenLogprob
from ..families.base import Family
from ..media.fitter import Prompt
from ..placement.plan import Plan
from ..utils.i18n import Text
from . import sampler
from .detokenizer import Detokenizer
from .logprobs import Sampled
from .vocabulary import Vocabulary


class BaseEngine:
    """What both engines know of their model, which each completion draws on."""

    def __init__(self, family: Family, plan: Plan, generation_config: Any) -> None:
        self.family, self.plan, self.defaults = family, plan, generation_config
        self.eos_ids = family.eos_ids(generation_config)
        self.vocabulary = Vocabulary(family.tokenizer)


class Completion:
    """One request's answer as it is written."""

    def __init__(self, engine: BaseEngine, request: Request, emit: Callable[[Event], None]) -> None:
        self.engine, self.request, self._emit = engine, request, emit
        self.detokenizer = Detokenizer(engine.family.tokenizer, request.stop)
        self.prompt = Prompt([], [], [], [])
        self.ids: list[int] = []
        self.first_token_at = 0.0

    def begin(self, prompt: Prompt, decoder_start: list[int] | None = None) -> None:
        """Called before the first token. `decoder_start` is what an encoder-decoder model's decoder begins with."""
        self.prompt = prompt
        self.detokenizer.begin(prompt.ids)
        self.sampling = sampler.SamplingState.start(self.request, self.engine.defaults, decoder_start or prompt.ids)

    @property
    def most_tokens(self) -> int:
        return min(self.request.generation.max_new_tokens, self.engine.plan.shape.context - len(self.prompt.ids))

    def add(self, sampled: Sampled) -> FinishReason | None:
        """Gives the reason if the answer ends with this token."""
        if (token := sampled.token) == sampler.NOT_FINITE:
            raise sampler.not_finite(self.engine.plan.dtype)
        is_end = token in self.engine.eos_ids
        if sampled.logprobs and not (is_end and self.ids):  # an end token counts only where it is the whole answer
            own, *top = (self._logprob(*pair) for pair in sampled.logprobs)
            self.detokenizer.add_logprobs([replace(own, top=tuple(top))])
        self.ids.append(token)
        self.sampling.append(token)
        self.first_token_at = self.first_token_at or time.monotonic()
        for delta in [] if is_end else self.detokenizer.add(token):
            self._emit(delta)
        if is_end or self.detokenizer.stopped:
            return "stop"
        return "length" if len(self.ids) >= self.most_tokens else None

    def _logprob(self, token: int, logprob: float) -> TokenLogprob:
        utf8 = self.engine.vocabulary[token]
        return TokenLogprob(utf8.decode(errors="backslashreplace"), logprob, utf8=utf8)

    def finish(self, reason: FinishReason) -> Reply:
        for delta in self.detokenizer.finish():
            self._emit(delta)
        output, prompt, count = self.detokenizer, self.prompt, len(self.ids)
        reply = Reply(output.text, reason, len(prompt.ids), count, notes=list(prompt.notes), media=prompt.shown)
        reply.reasoning, reply.logprobs = output.reasoning, output.logprobs
        if reason == "length" and count < self.request.generation.max_new_tokens:
            context = self.engine.plan.shape.context
            reply.notes.append(
                Text("The answer stopped at the end of the context, {context:,} tokens.", context=context)
            )
        if count > 1:
            reply.tokens_per_second = (count - 1) / (time.monotonic() - self.first_token_at)
        return reply
