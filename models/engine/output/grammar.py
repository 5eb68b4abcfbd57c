"""Holds an answer to a schema or to a tool call, by the tokens that llguidance allows at each step."""

import re
import threading
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, hf

from ...conversation import Request
from ...errors import UserError, gist
from ...notes import Note
from ...results import ToolCall
from ...structured.arguments import literal
from ...structured.calls import CLOSING, CUT_OFF, OPENING, CallFormat, CallReader, Function
from ...structured.schema import cause_in, closed, json_rule
from ...utils.marks import unfinished
from .reasoning import TAGS
from .sampler import Bitmask

WHOLE_CALLS = re.compile(rf"(?:\s*{OPENING}\n.*?\n{CLOSING})*", re.DOTALL)


class GrammarCompiler:
    def __init__(self, tokenizer: Any, eos_ids: set[int]) -> None:
        self._source, self.eos_ids = tokenizer, sorted(eos_ids & set(range(len(tokenizer))))
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    @property
    def tokenizer(self) -> LLTokenizer:
        """Made when it is first needed, since that takes a second."""
        with self._lock:
            try:
                self._tokenizer = self._tokenizer or hf.from_tokenizer(self._source, eos_token=self.eos_ids or None)
            except ValueError as error:
                raise UserError(
                    "This model's tokenizer cannot be held to a schema or a tool call ({cause}).", cause=gist(error)
                ) from None
            return self._tokenizer

    def special_token(self, text: str) -> int | None:
        """The special token that the text begins with, if it does."""
        first = self.tokenizer.tokenize_str(text, parse_special=True)[0]
        return first if self.tokenizer.is_special_token(first) else None

    def tag(self, text: str) -> str:
        """Writes a tag in Lark, as its special token if it has one."""
        return literal(text) if (token := self.special_token(text)) is None else f"<[{token}]>"

    def matcher(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # a schema that nothing can satisfy fails only now
        _check(matcher)
        return matcher


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise UserError("The schema cannot be used: {cause}.", cause=cause_in(matcher.get_error()))


class Constraint:
    """One answer's place in its grammar. It moves only with the answer's tokens, so a preemption leaves it be.

    The grammar applies after any reasoning. Where the model is free to answer in words, it applies only from the tag
    that opens a call: until then nothing is masked, and the answer is what it would be without it.
    """

    def __init__(self, compiler: GrammarCompiler, request: Request, call_format: CallFormat) -> None:
        self._compiler, self._is_json = compiler, request.schema is not None and request.tool_choice == "auto"
        self._is_optional = request.schema is None and request.tool_choice == "auto"
        tools = [tool for tool in request.tools if request.required_tool in ("", tool.name)]
        self._functions = {tool.name: Function(tool, call_format) for tool in tools}
        self._matcher = compiler.matcher(self._lark(request))
        self._reader = CallReader(self._functions)
        self.calls = self._reader.calls
        self._draft = ""  # the end of the reasoning, while that may be calls and nothing else
        self.is_calling = False
        self._is_active, self._has_text, self._held = False, False, ""
        self._think_tokens: list[int] = []

    def _lark(self, request: Request) -> str:
        rules, answers = [], []
        if request.schema is not None and self._is_json:
            answers.append(json_rule(closed(request.schema)))
        if self._functions:
            answers.append(r'call ("\n" call)*' if request.parallel_tool_calls else "call")
            names = [f"function{number}" for number in range(len(self._functions))]
            rules.append(f"call: {self._compiler.tag(OPENING)} ({' | '.join(names)}) {self._compiler.tag(CLOSING)}")
            rules += [function.rules(name) for name, function in zip(names, self._functions.values(), strict=True)]
        return "\n".join([rf"start: /[ \n]{{1,2}}/? ({' | '.join(answers)})", *rules])

    @property
    def tags(self) -> dict[int, str]:
        """The special tokens that `read` must be given as text."""
        tokens = {self._compiler.special_token(tag): tag for tag in (OPENING, CLOSING) if self._functions}
        return {token: tag for token, tag in tokens.items() if token is not None}

    @property
    def answer_mark(self) -> str:
        """Where the model may not answer in words, a call in its think block ends that block."""
        return f"\n{OPENING}" if self._functions and not self._is_optional else ""

    def begin(self, is_reasoning: bool, may_think: bool) -> None:
        """`may_think` lets the model open a block of reasoning, where its template has not."""
        self._is_active = not self._is_optional and not is_reasoning
        if self._is_active and may_think:
            self._think_tokens = [token for tag in TAGS if (token := self._compiler.special_token(tag)) is not None]

    @property
    def is_complete(self) -> bool:
        return self._is_active and self._matcher.is_stopped()

    def allowed(self) -> Bitmask | None:
        """While it reasons, the model may write anything but the end, which would leave no answer."""
        if self._is_active:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        elif self._is_optional:
            return None
        else:
            bits = np.packbits(np.ones(self._compiler.tokenizer.vocab_size, bool), bitorder="little")
        for token in self._think_tokens if self._is_active else self._compiler.eos_ids:
            bits[token // 8] ^= 1 << token % 8
        return bits

    def forced_tokens(self) -> list[int]:
        """The next tokens, where the grammar leaves only one text."""
        return list(self._matcher.compute_ff_tokens()) if self._is_active and not self._think_tokens else []

    def consume(self, token: int) -> None:
        if token in self._think_tokens:
            self._is_active = False
        elif self._is_active:
            self._matcher.consume_token(token)
            _check(self._matcher)
        self._think_tokens = []

    def _activate(self, text: str) -> bool:
        """Starts the grammar, and gives it the text that was written before it applied, if that fits."""
        has_tag = text.startswith(OPENING)
        pieces = re.split(f"({OPENING}|{CLOSING})", text) if has_tag else [text]
        tokens = [t for piece in pieces for t in self._compiler.tokenizer.tokenize_str(piece, parse_special=has_tag)]
        self._is_active = self._matcher.validate_tokens(tokens) == len(tokens) and self._matcher.consume_tokens(tokens)
        return self._is_active

    def find_calls_in_reasoning(self, reasoning: str, answer: str, final: bool) -> tuple[str, str]:
        """Qwen3.5 sometimes calls inside its think block. Such calls are drafts, unless nothing follows them.

        Gives the reasoning that is now certain, and the answer, to which the calls are moved at the end.
        """
        text, self._draft = self._draft + reasoning, ""
        if not self._is_optional or not text or answer.strip():
            return text, answer
        starts = [found.start() for found in re.finditer(OPENING, text)] + [unfinished(text, [OPENING])]
        start = len(text[: next(at for at in starts if _may_be_calls(text[at:], final) or at == starts[-1])].rstrip())
        calls = text[start:].strip()
        if not final:
            self._draft = text[start:]
            return text[:start], answer
        return (text[:start], calls) if calls.endswith(CLOSING) and self._activate(calls) else (text, answer)

    def read(self, answer: str, is_answering: bool, final: bool) -> tuple[str, list[ToolCall]]:
        """Divides the answer's new text into the words that are certain and the pieces of calls."""
        text, self._held, words = self._held + answer, "", ""
        if self._is_optional and not self._is_active:
            before, tag, after = text.partition(OPENING)
            if not (tag and self._activate(tag + after)):
                end = len(text) if final else len(text[: unfinished(text, [OPENING])].rstrip())
                self._held = text[end:]
                return text[:end], []
            words, text = before.rstrip(), tag + after
        elif is_answering and not self._is_active:  # the token that ended the reasoning may have had more in it
            text = text.lstrip() if self._activate(text.lstrip()) else ""
            self._is_active = True
        self.is_calling |= not self._has_text and text.lstrip().startswith("<")  # as no JSON does
        if not self.is_calling:
            self._has_text |= bool(text.strip())
            return text, []
        return words, self._reader.add(text)

    @property
    def notes(self) -> list[Note]:
        notes = [note for name in {call.name for call in self.calls} for note in self._functions[name].notes]
        return notes + [CUT_OFF] * self._reader.is_cut_off


def _may_be_calls(text: str, final: bool) -> bool:
    whole = WHOLE_CALLS.match(text)
    rest, start = text[whole.end() if whole else 0 :].strip(), f"{OPENING}\n"
    return not rest or (not final and start.startswith(rest[: len(start)]))
