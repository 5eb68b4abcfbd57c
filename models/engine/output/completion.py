"""What both engines do with each sampled token, and the Reply that comes of it."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...conversation import Delta, Event, Request
from ...families.base import Family
from ...media.fit.fitter import Prompt, Room, too_long
from ...media.fit.words import Words
from ...notes import Note
from ...placement.plan import Plan
from ...results import FinishReason, Reply, TokenLogprob, ToolCall
from . import sampler
from .detokenizer import Detokenizer
from .grammar import Constraint, GrammarCompiler
from .logprobs import Sampled
from .repetition import LOOPED, LoopDetector
from .vocabulary import Vocabulary


class OutputModel:
    """What an engine knows of its model, which each completion draws on."""

    def __init__(self, family: Family, plan: Plan, generation_config: Any) -> None:
        self.family, self.plan, self.defaults = family, plan, generation_config
        self.eos_ids = family.eos_ids(generation_config)
        self.vocabulary = Vocabulary(family.tokenizer)
        self.compiler = GrammarCompiler(family.tokenizer, self.eos_ids)


class Completion:
    """One request's answer as it is written."""

    def __init__(self, engine: OutputModel, request: Request, emit: Callable[[Event], None]) -> None:
        self.engine, self.request, self._emit = engine, request, emit
        self.detokenizer = Detokenizer(engine.family.tokenizer, request.stop, request.prefix)
        self.prompt = Prompt([], [], [], [])
        self.words = Words()
        self.ids: list[int] = []
        self.first_token_at = 0.0
        self.forced_ids: list[int] = []  # the prefix, where the decoder must be given it after the prompt
        self._constraint: Constraint | None = None
        self._notes: list[Note] = []
        self._loop = LoopDetector()

    def prepare(self) -> Request:
        """The request as the model's template can take it. Compiling a grammar is slow, so no step waits for this."""
        request, call_format, self._notes = self.engine.family.with_placed_system(self.request), None, []
        if request.tools or request.has_tool_history:
            support = self.engine.family.tool_support
            (request, self._notes), call_format = support.adapt(request), support.call_format
        if request.tools or request.schema is not None:
            self._constraint = Constraint(self.engine.compiler, request, call_format or "json")
        if '"description": "' in json.dumps(request.schema):
            self._notes.append(
                Note(
                    "The model was not shown the schema's descriptions. Put them in the prompt.",
                    "schema_descriptions",
                    "missed",
                )
            )
        return request

    def begin(self, family: Family, prompt: Prompt, decoder_start: list[int] | None = None) -> None:
        """Called before the first token. `decoder_start` is what an encoder-decoder model's decoder begins with."""
        self.prompt = prompt
        if family.prefix and not family.prompt_has_prefix:
            follows_a_word = not family.config.is_encoder_decoder and not decoder_start
            follows_a_word = follows_a_word and not self.engine.vocabulary[prompt.ids[-1]].isspace()
            self.forced_ids = family.tokenize(" " * follows_a_word + family.prefix.lstrip())
        if self.most_tokens < 1:
            raise too_long(len(prompt.ids) + len(self.forced_ids), Room(self.engine.plan.shape.context, 0))
        self.detokenizer.begin(prompt.ids, self._constraint, family.thinking)
        seen = (decoder_start or prompt.ids) + self.forced_ids
        self.sampling = sampler.SamplingState.start(self.request, self.engine.defaults, seen)
        self.sampling.allowed = self._constraint.allowed if self._constraint else None

    @property
    def most_tokens(self) -> int:
        room = self.engine.plan.shape.context - len(self.prompt.ids) - len(self.forced_ids)
        return min(self.request.generation.max_new_tokens, room)

    @property
    def has_grammar(self) -> bool:
        return self._constraint is not None

    def forced_tokens(self) -> list[int]:
        return self._constraint.forced_tokens() if self._constraint else []

    @property
    def _calls(self) -> list[ToolCall]:
        return self._constraint.calls if self._constraint else []

    def surely_ends_with(self, token: int) -> bool:
        """Whether the answer ends with a token, as far as that can be told without turning it into text."""
        return token == sampler.NOT_FINITE or token in self.engine.eos_ids or len(self.ids) + 1 >= self.most_tokens

    def add(self, sampled: Sampled) -> FinishReason | None:
        """Gives the reason if the answer ends with this token."""
        if (token := sampled.token) == sampler.NOT_FINITE:
            raise sampler.not_finite(self.engine.plan.dtype)
        is_end, constraint = token in self.engine.eos_ids, self._constraint
        if constraint:
            constraint.consume(token)
        if sampled.logprobs and not (is_end and self.ids):  # an end token counts only where it is the whole answer
            own, *top = (self._logprob(*pair) for pair in sampled.logprobs)
            self.detokenizer.add_logprobs([replace(own, top=tuple(top))])
        self.ids.append(token)
        self.sampling.append(token)
        self.first_token_at = self.first_token_at or time.monotonic()
        deltas = [] if is_end else self.detokenizer.add(token)
        if constraint and constraint.is_calling:
            self.detokenizer.drop_logprobs()
            if len(self.ids) == 1:  # so that the answer counts as begun before the call has a name
                deltas.append(Delta(""))
        for delta in deltas:
            self._emit(delta)
            self._loop.add(delta.tool_call.arguments if delta.tool_call else delta.text)
        if is_end or self.detokenizer.stopped or (constraint and constraint.is_complete):
            return "stop"
        return "length" if len(self.ids) >= self.most_tokens or self._loop.found else None

    def _logprob(self, token: int, logprob: float) -> TokenLogprob:
        utf8 = self.engine.vocabulary[token]
        return TokenLogprob(utf8.decode(errors="backslashreplace"), logprob, utf8=utf8)

    def finish(self, reason: FinishReason) -> Reply:
        for delta in self.detokenizer.finish():
            self._emit(delta)
        output = self.detokenizer
        count = len(self.ids)
        reply = Reply(
            text=output.text,
            finish_reason=reason,
            prompt_tokens=len(self.prompt.ids),
            completion_tokens=count,
            notes=[*self.prompt.notes, *self._notes, *(self._constraint.notes if self._constraint else [])],
            media=self.prompt.shown,
            reasoning=output.reasoning,
            logprobs=output.logprobs,
            tool_calls=self._calls,
            marked_text=output.marked_text,
        )
        self.words.account_for(reply)
        if reason == "length" and self._loop.found:
            reply.notes.append(LOOPED)
        elif reason == "length" and count < self.request.generation.max_new_tokens:
            context = self.engine.plan.shape.context
            reply.notes.append(
                Note(
                    "The answer stopped at the end of the context, {context:,} tokens.",
                    "context_ended",
                    "missed",
                    context=context,
                )
            )
        if count > 1:
            reply.tokens_per_second = (count - 1) / (time.monotonic() - self.first_token_at)
        return reply
