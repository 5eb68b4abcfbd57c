"""From a model's tokens to its reasoning and its answer."""

from typing import TYPE_CHECKING, Any

from ...conversation import Delta
from ...results import TokenLogprob
from ...utils.marks import unfinished
from .reasoning import TAGS, ReasoningParser

if TYPE_CHECKING:
    from .grammar import Constraint

PROMPT_END = 24  # tokens: enough for an opening tag that is spelt a character at a time
GROUNDING_TOKENS = {f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end")}


class Output:
    """What has been released of a model's text. The answer ends before a stop string, and never shows a part of one."""

    def __init__(self, stop: tuple[str, ...], prefix: str = "") -> None:
        self.stop, self.prefix = [text for text in stop if text], prefix
        self.text, self.reasoning, self.stopped = "", "", False
        self.logprobs: list[TokenLogprob] = []  # of the answer's tokens
        self._held, self._released_logprobs, self._has_reasoned = "", 0, False

    def add_logprobs(self, logprobs: list[TokenLogprob]) -> None:
        """They go out with the next text. The white space between reasoning and answer belongs to neither."""
        if self.logprobs or not self._has_reasoned or any(one.token.strip() for one in logprobs):
            self.logprobs += logprobs

    def drop_logprobs(self) -> None:
        """Drops the log probabilities that have not gone out with any text."""
        del self.logprobs[self._released_logprobs :]

    def parse(self, parser: ReasoningParser, text: str, final: bool) -> tuple[str, str]:
        """The reasoning and the answer in the text. Tokens that turn out to be reasoning lose their logprobs."""
        was_reasoning = parser.is_reasoning
        reasoning, answer = parser.add(text, final)
        if was_reasoning or reasoning or parser.is_reasoning:
            self.logprobs[:], self._has_reasoned = self.logprobs[-1:] if answer.strip() else [], True
        return reasoning, answer

    def _begin(self, text: str) -> str:
        """White space at the start counts only after a prefix, and only if that does not end in a space itself."""
        return text.lstrip() if not self.prefix else text.lstrip(" ") if self.prefix.endswith(" ") else text

    def release(self, reasoning: str, answer: str, final: bool) -> list[Delta]:
        if self.stopped:
            return []
        text = self._held + answer if self.text else self._begin(self._held + answer)
        if found := [at for stop in self.stop if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(found), True
        else:
            end = len(text) if final else unfinished(text, self.stop)
        self.reasoning, self.text, self._held = self.reasoning + reasoning, self.text + text[:end], text[end:]
        deltas = [Delta(reasoning, is_reasoning=True)] if reasoning else []
        self._has_reasoned |= bool(reasoning)
        if end:
            deltas.append(Delta(text[:end], logprobs=tuple(self.logprobs[self._released_logprobs :])))
            self._released_logprobs = len(self.logprobs)
        if self.stopped and self.text:  # the tokens that are left spell the stop string
            self.drop_logprobs()
        return deltas


class Detokenizer(Output):
    """Releases text only when it is final: never half a character, nor what may be the start of a tag."""

    def __init__(self, tokenizer: Any, stop: tuple[str, ...], prefix: str = "") -> None:
        super().__init__(stop, prefix)
        self._constraint: Constraint | None = None
        self._call_tags: dict[int, str] = {}
        self.tokenizer, self._parser = tokenizer, ReasoningParser()
        self._window: list[int] = []  # how a token reads depends on the one before, so that one stays
        self._context = 0
        self._special: set[str] = set()  # the special tokens that the parser was given, which users are not shown
        self._grounding: list[tuple[int, str]] = []  # the tokens around boxes and labels, with their places in the text

    @property
    def marked_text(self) -> str:
        """The text with those tokens put back, or "" if it had none."""
        pieces, done = [], 0
        for place, name in self._grounding:
            pieces += [self.text[done:place], name]
            done = place
        return "".join(pieces) + self.text[done:] if pieces else ""

    def begin(self, prompt: list[int], constraint: "Constraint | None" = None, may_think: bool = False) -> None:
        """Called before the first token."""
        self._parser = ReasoningParser(self._decode(prompt[-PROMPT_END:], skip_special_tokens=False), bool(self.prefix))
        if self.prefix:  # the first token keeps its space only after another
            self._window = self.tokenizer.encode("a", add_special_tokens=False)
            self._context = len(self._window)
        if constraint:
            self._constraint, self._call_tags = constraint, constraint.tags
            constraint.begin(self._parser.is_reasoning, may_think)
            self._parser.answer_mark = constraint.answer_mark

    def _decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(ids, **options))

    def _pending(self) -> str:
        return self._decode(self._window)[len(self._decode(self._window[: self._context])) :]

    def _special_tag(self, token: int) -> str:
        """The tag, or start of one, that a special token stands for. Decoding leaves such tokens out."""
        if self._parser.is_answering or self._decode([token]):
            return ""
        name = self._decode([token], skip_special_tokens=False)
        return name if any(tag.startswith(name) for tag in (*TAGS, *TAGS.values())) else ""

    def add(self, token: int) -> list[Delta]:
        self._window.append(token)
        new, tag = self._pending(), self._special_tag(token)
        if not new and not self._parser.is_reasoning and (name := self._decode([token], False)) in GROUNDING_TOKENS:
            self._grounding.append((len(self.text + self._held), name))
        if tag:
            self._special.add(tag)
        elif token in self._call_tags and not self._decode([token]):
            tag = self._call_tags[token]
        elif not new or new.endswith("\ufffd"):
            return []
        self._window = self._window[self._context if new else 0 :]
        self._context = len(self._window)
        return self._parse(new + tag, final=False)

    def finish(self) -> list[Delta]:
        return self._parse(self._pending().rstrip("\ufffd"), final=True)

    def _parse(self, new: str, final: bool) -> list[Delta]:
        hidden = set() if self._parser.is_answering else self._special
        reasoning, answer = self.parse(self._parser, new, final)
        for tag in hidden:
            reasoning, answer = reasoning.replace(tag, ""), answer.replace(tag, "")
        if not self._constraint:
            return self.release(reasoning, answer, final)
        reasoning, answer = self._constraint.find_calls_in_reasoning(reasoning, answer, final)
        words, pieces = self._constraint.read(answer, self._parser.is_answering, final)
        return self.release(reasoning, words, final) + [Delta("", tool_call=piece) for piece in pieces]
