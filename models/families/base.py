"""What the engine asks of a family, with the answers that suit a Llama-like decoder."""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from ..conversation import Message, Request
from ..errors import UserError, gist
from ..media.fit.budget import Bounds
from ..media.source import Media, View
from ..notes import Note
from ..settings import Effort
from ..structured.qwen_tools import with_qwen_tools
from ..thinking import Mode, Thinking, levels_in
from .anatomy import Anatomy
from .pretrained import load_whole
from .templates import BREAK, SystemPlaces, ToolSupport, Turn, first_left_out, plain_json, system_places, turn

ANSWER = f"{BREAK}answer{BREAK}"  # stands for an answer's text, to find where a template puts that
OPEN_THINK_BLOCK = re.compile(r"[\n>]<think>\s*\Z")
Batch = dict[str, Any]  # host tensors for one pass through the vision tower
Put = Callable[[Tensor], Tensor]  # sends a host tensor to the card at work


@dataclass
class ModelInput:
    """A chunk of one prompt, or those of several end to end. The tensors are on the embedding's card."""

    embeds: Tensor  # [1, tokens, width]
    positions: Tensor  # [..., 1, tokens]
    cache: Any
    deep: Tensor | None  # [feature_depth - 1, tokens, width]: features for the first layers, zero at text
    send: Callable[[Tensor, torch.device], Tensor]
    last_tokens: tuple[int, ...] = (-1,)  # the place of each chunk's last token


class Family(Anatomy):
    processor: Any
    tokenizer: Any
    drops_to_fit = True
    tokens_between_frames = 0.0  # about how many its markup adds for each frame of a video, as for their times
    tells_times = True
    thinking = False
    effort: Effort | None = None  # among the template's levels
    closes_thinking = False  # where the template opens a think block whatever it is told
    prefix = ""  # how the answer begins
    tools: list[Turn] | None = None

    # Loading.

    def check_loadable(self) -> None:
        """Refuses, before any download, what can be planned but not loaded."""

    def open(self, folders: list[Path], trust_remote_code: bool) -> None:
        """Load the processor and tokenizer. `folders` holds the checkpoint's, then any language model's."""
        # A family is written for its type's own processor, whichever class a fine-tune's files name.
        is_by_type = self.batched and not trust_remote_code
        kind = transformers.PROCESSOR_MAPPING[type(self.config)] if is_by_type else transformers.AutoProcessor
        self.processor = kind.from_pretrained(folders[0], trust_remote_code=trust_remote_code)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.processor.chat_template = self.processor.chat_template or self.tokenizer.chat_template

    def load(self, folders: list[Path], **options: Any) -> Any:
        return load_whole(getattr(transformers, self.auto_class), folders[0], self.name, **options)

    def eos_ids(self, generation_config: Any) -> set[int]:
        """Collects the tokens that end an answer. A config, the tokenizer and the template may each omit one."""
        controls = {number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        # A config's class fills in defaults, which in another vocabulary are ordinary words.
        configured = {*_listed(getattr(self.text, "eos_token_id", None))} & controls
        named = {*_listed(generation_config.eos_token_id), *_listed(self.tokenizer.eos_token_id)}
        return named | configured | self._end_of_turn()

    def _end_of_turn(self) -> set[int]:
        """Finds the added token, if any, with which the template follows an answer."""
        if not self.template_text:
            return set()
        turns = [
            {"role": role, "content": text if self.sees == "nothing" else [{"type": "text", "text": text}]}
            for role, text in (("user", "?"), ("assistant", ANSWER))
        ]
        try:
            after = self._render(turns, False, None).partition(ANSWER)[2].lstrip()
        except UserError:
            return set()
        added = self.tokenizer.added_tokens_decoder.items()
        return {number for number, token in added if after.startswith(token.content)}

    def generator(self, model: Any) -> Any:
        """The part of the model that has the generation config, and whose `generate` takes text alone."""
        return model

    # The prompt. The fitter's PromptFormat says what the methods without a docstring are for.

    def for_request(self, request: Request) -> Self:
        """The family, with its chat template set as one request asks."""
        family = copy.copy(self)
        family.thinking = request.generation.thinking == "on" and not request.prefix
        if family.thinking and (effort := request.generation.reasoning_effort) != "auto":
            family.effort = Thinking(levels=levels_in(self.template_text)).nearest(effort)
        family.closes_thinking = request.forbids_thinking
        family.prefix = self.as_plain_text(request.prefix_words)
        if request.tools and self.tool_support.lists_tools:
            family.tools = plain_json([tool.to_json() for tool in request.tools], self.as_plain_text)
        return family

    @property
    def template_text(self) -> str:
        return str(getattr(self.processor, "chat_template", None) or "")

    def with_placed_system(self, request: Request) -> Request:
        """The request, with its system messages where the template shows them."""
        if self._system_places == "anywhere":
            return request
        return request.with_one_system("system" if self._system_places == "first" else "user")

    @functools.cached_property
    def _system_places(self) -> SystemPlaces:
        if not self.template_text:
            return "anywhere"
        return system_places(lambda turns: self._template(turns, True, None), self.sees != "nothing")

    @functools.cached_property
    def thinking_mode(self) -> Mode:
        if "enable_thinking" in self.template_text:
            return "switch"
        if "<think>" in self.template_text:
            question = {"role": "user", "content": "?" if self.sees == "nothing" else [{"type": "text", "text": "?"}]}
            if OPEN_THINK_BLOCK.search(self._render([question], True, None)):
                return "always"
        return "never"

    @functools.cached_property
    def tool_support(self) -> ToolSupport:
        if not self.template_text:
            return ToolSupport()
        return ToolSupport.find(lambda turns, tools: self._template(turns, True, tools), self.sees != "nothing")

    @property
    def prompt_has_prefix(self) -> bool:
        """Whether the prompt ends with the answer's prefix. If not, the decoder gets that a token at a time."""
        return self.causal

    def request_notes(self, request: Request) -> list[Note]:
        generation = request.generation
        if generation.thinking == "on" and request.prefix:
            return [Note("The answer's beginning was given, so the model did not think first.", "thinking_skipped")]
        if generation.thinking == "on" and self.thinking_mode == "never":
            return [Note("This model has no switch for thinking, so that setting does nothing.", "no_thinking_switch")]
        if self.thinking and generation.reasoning_effort not in ("auto", self.effort):
            if not self.effort:
                return [
                    Note("This model has no levels of effort, so it thinks as it always does.", "effort", "routine")
                ]
            return [
                Note(
                    "This model has no effort '{asked}', so it was given '{level}'.",
                    "effort",
                    "routine",
                    asked=generation.reasoning_effort,
                    level=self.effort,
                )
            ]
        return []

    @property
    def frame_group(self) -> int:
        return 1

    def view(self, media: Media, bounds: Bounds) -> View:
        raise NotImplementedError

    def detail(self, messages: list[Message[View]]) -> str:
        return ""

    def placeholder(self, view: View) -> str:
        """What the chat template leaves where a view goes."""
        raise NotImplementedError

    def markup(self, view: View) -> str:
        """What replaces the placeholder, with one feature token for each of the view's equal runs of them."""
        return self.placeholder(view)

    @property
    def feature_ids(self) -> set[int]:
        return set()

    def render(self, messages: list[Message[View]]) -> str:
        def content(message: Message[View]) -> list[dict[str, str]]:
            return [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in message.parts]

        return self.apply_template([self.turn(message, content(message)) for message in messages])

    def turn(self, message: Message[Any], content: Any) -> Turn:
        return turn(message, content, self.as_plain_text)

    def apply_template(self, messages: list[Turn], add_generation_prompt: bool = True) -> str:
        """A prefix stands where the template would put an answer's text, so it has that answer's spacing."""
        if lost := first_left_out(messages, lambda turns: self._template(turns, add_generation_prompt, self.tools)):
            raise UserError(
                "The model's chat template would leave out a message from the {role}. Put its text in the question.",
                role=lost["role"],
            )
        if not (add_generation_prompt and self.prefix and self.prompt_has_prefix):
            return self._template(messages, add_generation_prompt, self.tools)
        content = ANSWER if self.sees == "nothing" else [{"type": "text", "text": ANSWER}]
        text = self._template([*messages, {"role": "assistant", "content": content}], False, self.tools)
        return (text.rpartition(ANSWER)[0] or self._template(messages, True, self.tools)) + self.prefix

    def _template(self, messages: list[Turn], add_generation_prompt: bool, tools: list[Turn] | None) -> str:
        if self.writes_qwen_tools:
            messages = with_qwen_tools(messages, tools or [])
        text = self._render(messages, add_generation_prompt, tools)
        if self.closes_thinking and add_generation_prompt and OPEN_THINK_BLOCK.search(text[-32:]):
            return text.rstrip() + "\n\n</think>\n\n"
        return text

    @property
    def writes_qwen_tools(self) -> bool:
        return self.knows_qwen_tools and "tools" not in self.template_text

    def _render(self, messages: list[Turn], add_generation_prompt: bool, tools: list[Turn] | None) -> str:
        options: dict[str, Any] = {
            "add_generation_prompt": add_generation_prompt,
            "enable_thinking": self.thinking,
            "tools": tools,
        }
        if self.effort:
            options["reasoning_effort"] = self.effort
        try:
            return str(self.processor.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(
                "The model's chat template refused the conversation ({cause}).", cause=gist(error)
            ) from None

    def tokens(self, messages: list[Message[View]]) -> tuple[list[int], list[bool]]:
        views = [view for message in messages for view in message.attachments]
        rest, text, runs = self.render(messages), "", []
        for view in views:
            before, found, rest = rest.partition(self.placeholder(view))
            if not found:
                raise UserError("The model's chat template has no place for '{name}'.", name=view.media.attachment.name)
            text += before + self.markup(view)
            count = sum(token in self.feature_ids for token in self.tokenize(self.markup(view)))
            runs += [view.tokens // count] * count
        features, lengths = self.feature_ids, iter(runs)
        ids = [i for token in self.tokenize(text + rest) for i in [token] * (next(lengths) if token in features else 1)]
        return ids, [token in features for token in ids]

    def cost(self, view: View) -> int:
        return view.tokens + self.count_tokens(self.markup(view))

    def count_tokens(self, text: str) -> int:
        return len(self.tokenize(text))

    def tokenize(self, text: str) -> list[int]:
        pieces = self.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]

    def as_plain_text(self, text: str) -> str:
        text = text.encode(errors="replace").decode().replace(BREAK, "")
        return self._controls.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)

    @functools.cached_property
    def _controls(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        names = {token.content for token in added if token.special or token.content.startswith("<")}
        names.add(str(getattr(self.processor, "video_token", "<video>")))
        names |= {tag for tag in ["</think>"] if tag in self.template_text}  # it would drop all that comes before
        return re.compile("|".join(map(re.escape, sorted(names))))

    def positions(self, model: Any, ids: list[int], views: list[View]) -> Tensor:
        """[..., 1, tokens], on the host. The answer's tokens count on from the largest."""
        return torch.arange(len(ids))[None]

    # The arithmetic.

    def batches(self, view: View, frames: Iterator[Image.Image], tokens: int) -> Iterator[Batch]:
        """The frames, ready for the tower, in batches of up to so many tokens where they can be divided."""
        raise NotImplementedError

    def batch_tokens(self, batch: Batch) -> int | None:
        """How many tokens a batch gives, if it may share a pass through the tower, with its tensors concatenated."""
        return None

    def encode(self, tower: dict[str, Any], batch: Batch, put: Put) -> Tensor:
        """[tokens, feature_depth * width]. `tower` has the modules named in `vision`, or copies of them."""
        raise NotImplementedError

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        return model.get_input_embeddings()(ids)

    def prefill(self, model: Any, chunk: ModelInput) -> Tensor:
        """Fills the cache, and gives the hidden state of each chunk's last token: [chunks, 1, width]."""
        decoder = model.get_submodule(self.decoder)
        output = decoder(inputs_embeds=chunk.embeds, position_ids=chunk.positions, cache=chunk.cache, use_cache=True)
        return torch.stack([output.last_hidden_state[:, place] for place in chunk.last_tokens])

    def decode(self, model: Any, embeds: Tensor, positions: Tensor, states: Any) -> Tensor:
        """One token of each sequence: [rows, 1, width] in and out.

        The engine's attention has the KV caches. `states` is the cache of a model with recurrent layers, or None.
        """
        decoder = model.get_submodule(self.decoder)
        return decoder(inputs_embeds=embeds, position_ids=positions, cache=states, use_cache=False).last_hidden_state

    def position_bias(self, model: Any, keys: int) -> Tensor | None:
        """What a decoded token adds to its attention scores for the last so many tokens: [1, heads, 1, keys]."""
        return None

    def logits(self, model: Any, hidden: Tensor) -> Tensor:
        return model.get_submodule(self.head)(hidden)


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def in_batches(frames: Iterator[Image.Image], size: int) -> Iterator[list[Image.Image]]:
    while batch := [frame for _, frame in zip(range(size), frames, strict=False)]:
        yield batch


def batch_groups(groups: int, fitting: int) -> int:
    """Groups of frames in a batch: as many as fit, but leaving a dozen batches to share among the cards."""
    return max(1, min(fitting, groups // 12))
