"""Another server's deltas, as ours. It may give reasoning a field of its own, or leave it in the text."""

import threading
import time
from dataclasses import replace
from typing import Any

from ..conversation import Delta, Reply, TokenLogprob, ToolCall
from ..engine.output.detokenizer import Output
from ..engine.output.reasoning import TAGS, ReasoningParser
from ..structured.calls import CUT_OFF, new_call
from .base import Sink

OPENING = "<think>"


def _logprob(entry: Any) -> TokenLogprob:
    top = sorted(map(_logprob, getattr(entry, "top_logprobs", None) or []), key=lambda one: -one.logprob)
    logprob = -9999.0 if entry.logprob is None else entry.logprob  # llama.cpp writes minus infinity as null
    return TokenLogprob(entry.token, logprob, tuple(top), None if entry.bytes is None else bytes(entry.bytes))


class DeltaReader:
    """Passes text on to a sink, and keeps it in a reply.

    With `may_be_open`, the server's template may have left a think block open, which only its closing tag would show.
    Text that comes with no sign of either kind then waits for that tag, or for the end.
    """

    def __init__(self, reply: Reply, sink: Sink, stop: tuple[str, ...], may_be_open: bool, prefix: str = "") -> None:
        self.reply, self._sink, self._output = reply, sink, Output(stop, prefix)
        self.tool = ""  # the tool whose arguments the answer is, where a schema stands in for a call
        self.is_sent = False  # whether the request has gone to the server
        self.first_at, reply.logprobs = 0.0, self._output.logprobs
        self._parser: ReasoningParser | None = ReasoningParser(
            has_begun=bool(prefix)
        )  # None once the server has shown that it parses
        self._undecided = "" if may_be_open else None
        self._calls: dict[int, ToolCall] = {}
        self._lock = threading.Lock()  # whichever thread cancels the request calls `finish`

    @property
    def stopped(self) -> bool:
        return self._output.stopped

    def add(self, choice: Any) -> None:
        delta = choice.delta
        for piece in getattr(delta, "tool_calls", None) or []:
            name, arguments = (getattr(piece.function, field, None) or "" for field in ("name", "arguments"))
            self._add_to_call(piece.index, ToolCall(piece.id or "", name, arguments))
        fields = (getattr(delta, name, None) for name in ("reasoning_content", "reasoning"))
        reasoning = next((text for text in fields if text and isinstance(text, str)), "")
        text = getattr(delta, "content", None) or ""
        if self.tool and text:
            self._add_to_call(0, ToolCall("", self.tool, text))
            text = ""
        if (text or not reasoning) and (entries := getattr(choice.logprobs, "content", None)):
            with self._lock:
                self._output.add_logprobs([*map(_logprob, entries)])
        if not reasoning and not text:
            return
        self.first_at = self.first_at or time.monotonic()
        self.reply.completion_tokens += 1  # until the server gives its own count
        with self._lock:
            if reasoning:
                text, self._undecided, self._parser = (self._undecided or "") + text, None, None
            self._release(reasoning if self.reply.reasoning else reasoning.lstrip(), self._decided(text), final=False)

    def _add_to_call(self, index: int, piece: ToolCall) -> None:
        """A call is passed on from when it has a name."""
        self.reply.completion_tokens += 1
        call = self._calls.get(index) or new_call("", "")
        call_id = call.id if call.name else piece.id or call.id
        whole = self._calls[index] = ToolCall(call_id, call.name or piece.name, call.arguments + piece.arguments)
        if whole.name and (piece.arguments or not call.name):
            self._sink(Delta("", tool_call=replace(whole, arguments=piece.arguments) if call.name else whole))

    def end_calls(self, is_cut_off: bool) -> None:
        calls = list(self._calls.values())
        if calls and is_cut_off:
            calls.pop()
            self.reply.notes.append(CUT_OFF)
        for call in calls:
            if not call.arguments:
                self._sink(Delta("", tool_call=replace(call, arguments="{}")))
        self.reply.tool_calls = [replace(call, arguments=call.arguments or "{}") for call in calls]

    def finish(self) -> None:
        with self._lock:
            text, self._undecided = self._undecided or "", None
            self._release("", text, final=True)

    def _decided(self, new: str) -> str:
        if self._undecided is None:
            return new
        text, self._undecided = self._undecided + new, None
        if text.lstrip().startswith(tuple(TAGS)):
            return text
        before, closed, _ = text.partition(TAGS[OPENING])
        if closed:
            return text if OPENING in before else OPENING + text
        self._undecided = text
        return ""

    def _release(self, reasoning: str, text: str, final: bool) -> None:
        if self._parser:
            reasoning, text = self._output.parse(self._parser, text, final)
        deltas = self._output.release(reasoning, text, final)
        self.reply.text, self.reply.reasoning = self._output.text, self._output.reasoning
        for delta in deltas:
            self._sink(delta)
