"""Another server's deltas, as ours. It may give reasoning a field of its own, or leave it in the text."""

import re
import threading
import time
from dataclasses import replace
from typing import Any

from ..conversation import Delta
from ..engine.output.detokenizer import Output
from ..engine.output.reasoning import TAGS, ReasoningParser
from ..engine.output.repetition import LoopDetector
from ..notes import Note
from ..results import Reply, TokenLogprob, ToolCall
from ..structured.calls import CUT_OFF, new_call
from ..utils.marks import unfinished
from .base import Sink

QUOTES = ("`", '"', "'", "“", "‘", "「")
THINKS = re.compile(r"think|reason|qwq|qvq|(?<![a-z0-9])r1\b|glm-?4\.\dv|mimo|minimax-m")
NEVER_THINKS = re.compile(r"instruct|qwen-?2|smolvlm|llava|gemma-?3|gpt-")
RETRACTED = Note(
    "The server marked the model's reasoning only at its end, so a stream showed it as part of the answer.",
    "reasoning_retracted",
)


def _logprob(entry: Any) -> TokenLogprob:
    top = sorted(map(_logprob, getattr(entry, "top_logprobs", None) or []), key=lambda one: -one.logprob)
    logprob = -9999.0 if entry.logprob is None else entry.logprob  # llama.cpp writes minus infinity as null
    return TokenLogprob(entry.token, logprob, tuple(top), None if entry.bytes is None else bytes(entry.bytes))


def _texts(delta: Any) -> tuple[str, str]:
    """A delta's reasoning and its answer. Mistral's servers give both as a list of parts."""
    fields = (getattr(delta, name, None) for name in ("reasoning_content", "reasoning"))
    reasoning = next((text for text in fields if text and isinstance(text, str)), "")
    content = getattr(delta, "content", None) or getattr(delta, "refusal", None)
    if isinstance(content, list):
        reasoning += "".join(_joined(part.get("thinking")) for part in content)
    return reasoning, _joined(content)


def _joined(content: Any) -> str:
    return "".join(part.get("text") or "" for part in content) if isinstance(content, list) else content or ""


def named_as(kind: re.Pattern[str], names: tuple[str, ...]) -> bool:
    return any(kind.search(name.rstrip("/").rpartition("/")[2].lower()) for name in names)


class UnopenedBlock:
    """Finds reasoning that has only its closing tag, because the server's template wrote the opening one.

    It passes a text on as it comes, and from its start again, with the opening tag, once a lone closing tag shows.
    """

    def __init__(self, is_expected: bool, is_held: bool) -> None:
        self.is_held = is_held  # whether the text waits for the tag, or for its own end
        self.is_found = False
        self.is_expected, self._is_settled = is_expected, False
        self._text, self._passed = "", 0

    def settle(self) -> str:
        """Stops looking, and returns the text that was held."""
        held, self._text, self._is_settled = self._text[self._passed :], "", True
        return held

    def add(self, new: str, final: bool) -> str:
        if self._is_settled:
            return new
        text = self._text = self._text + new
        if text.lstrip().startswith(tuple(TAGS)):
            return self.settle()
        for opening, closing in TAGS.items():
            before, found, after = text.partition(closing)
            if found and (after or final):
                rest = self.settle()
                self.is_found = opening not in before and (self.is_expected or not _is_mentioned(before, after))
                return opening + text if self.is_found else rest
        if final:
            return self.settle()
        start = self._passed
        if not self.is_held:
            self._passed = max(start, unfinished(text, TAGS.values()))
        return text[start : self._passed]


def _is_mentioned(before: str, after: str) -> bool:
    """Whether the tag between these texts is part of an answer: in quotes, in code, in JSON or within a sentence."""
    is_in_code = before.count("```") % 2 == 1 or before.lstrip().startswith(("{", "[{", '["'))
    if is_in_code or after.startswith("\n"):
        return is_in_code
    return (before.endswith(QUOTES) and after.startswith((*QUOTES, "”", "’", "」"))) or (
        before.endswith(" ") and not after[:1].isalnum() and not before.rstrip().endswith((".", "!", "?"))
    )


class DeltaReader:
    """Passes text on to a sink, and keeps it in a reply."""

    def __init__(self, reply: Reply, sink: Sink, stop: tuple[str, ...], block: UnopenedBlock, prefix: str = "") -> None:
        self.reply, self._sink, self._output = reply, sink, Output(stop, prefix)
        self.block, self.loop = block, LoopDetector()
        self.tool = ""  # the tool whose arguments the answer is, where a schema stands in for a call
        self.is_sent = False  # whether the request has gone to the server
        self.first_at, reply.logprobs = 0.0, self._output.logprobs
        self._parser: ReasoningParser | None = ReasoningParser(
            has_begun=bool(prefix)
        )  # None once the server has shown that it parses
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
        reasoning, text = _texts(delta)
        if self.tool and text:
            self._add_to_call(0, ToolCall("", self.tool, text))
            text = ""
        if (text or not reasoning) and (entries := getattr(choice.logprobs, "content", None)):
            with self._lock:
                self._output.add_logprobs([*map(_logprob, entries)])
        if not reasoning and not text:
            return
        self.first_at = self.first_at or time.monotonic()
        self.loop.add(reasoning + text)
        self.reply.completion_tokens += 1  # until the server gives its own count
        with self._lock:
            if reasoning:
                text, self._parser = self.block.settle() + text, None
            self._release(reasoning if self.reply.reasoning else reasoning.lstrip(), text, final=False)

    def _add_to_call(self, index: int, piece: ToolCall) -> None:
        """A call is passed on from when it has a name."""
        self.reply.completion_tokens += 1
        self.loop.add(piece.arguments)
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

    def stop_holding(self) -> None:
        with self._lock:
            self.block.is_held = False
            self._release("", "", final=False)

    def finish(self) -> None:
        with self._lock:
            self._release("", "", final=True)

    def _release(self, reasoning: str, text: str, final: bool) -> None:
        was_found = self.block.is_found
        text = self.block.add(text, final)
        is_retracted = self.block.is_found and not was_found and bool(self._output.text)
        if self.block.is_found and not was_found:
            self._start_again()
        if self._parser:
            reasoning, text = self._output.parse(self._parser, text, final)
        elif not self._output.text:  # a server that parses may leave the closing tag in the answer
            for closing in TAGS.values():
                text = text.lstrip().removeprefix(closing)
        deltas = self._output.release(reasoning, text, final)
        self.reply.text, self.reply.reasoning = self._output.text, self._output.reasoning
        if is_retracted:
            deltas[0] = replace(deltas[0], retracts=True)
            self.reply.notes.append(RETRACTED)
        for delta in deltas:
            self._sink(delta)

    def _start_again(self) -> None:
        self._output, self._parser = Output(tuple(self._output.stop)), ReasoningParser()
        self._output.logprobs = self.reply.logprobs
