"""Whether a model will reason about a request, and the sampling that its makers advise when it does."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .conversation import Request
from .settings import EFFORTS, Effort

# From the cards of Qwen3-VL and Qwen3.5, which warn that greedy reasoning goes in loops.
QWEN_ADVICE = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 32_768}
QWEN_LEVELS: tuple[Effort, ...] = ("low", "medium", "xhigh")  # its template refuses any other
Mode = Literal["never", "switch", "always"]


@dataclass(frozen=True)
class Thinking:
    mode: Mode = "never"
    advice: dict[str, Any] = field(default_factory=QWEN_ADVICE.copy)
    levels: tuple[Effort, ...] = ()  # of effort, that its chat template takes

    @classmethod
    def of(cls, mode: Mode, generation_config: Any) -> "Thinking":
        """A checkpoint's own values go first, unless they amount to greedy decoding."""
        own = {name: getattr(generation_config, name, None) for name in ("temperature", "top_p", "top_k")}
        samples = generation_config.do_sample and own["top_k"] != 1 and 0.5 <= (own["temperature"] or 0) <= 2
        return cls(mode, QWEN_ADVICE | {name: value for name, value in own.items() if value and samples})

    @classmethod
    def by_name(cls, name: str) -> "Thinking":
        """Goes by the name of a model whose chat template is out of reach."""
        name = name.rstrip("/").rpartition("/")[2].lower()
        if not re.search(r"qwen-?3", name) or "instruct" in name:
            return cls()
        return cls("always" if "thinking" in name else "switch", levels=QWEN_LEVELS if "qwen3.8" in name else ())

    def nearest(self, effort: Effort) -> Effort | None:
        """Gives the lowest of its levels that is at least so high, or else its highest."""
        enough = (level for level in self.levels if EFFORTS.index(level) >= EFFORTS.index(effort))
        return next(enough, self.levels[-1] if self.levels else None)

    def happens_for(self, request: Request) -> bool:
        is_wanted = self.mode == "always" or (self.mode == "switch" and request.generation.thinking == "on")
        return is_wanted and not request.forbids_thinking

    def advise(self, request: Request, may_lengthen: bool) -> Request:
        """The request, with the advised values in place of those that its user has not set."""
        if not self.happens_for(request):
            return request
        unset = {name: value for name, value in self.advice.items() if not request.generation.is_given(name)}
        if not may_lengthen:
            unset.pop("max_new_tokens", None)
        return replace(request, generation=request.generation.replace(**unset))


def levels_in(template: str) -> tuple[Effort, ...]:
    """Finds the levels of effort that a chat template names. One that only passes the word on takes the usual three."""
    if "reasoning_effort" not in template:
        return ()
    named = tuple(level for level in EFFORTS if re.search(f"[\"']{level}[\"']", template))
    return named if len(named) > 1 else ("low", "medium", "high")
