"""What the planner and the engine ask of a family, with the answers that suit a Llama-like decoder."""

import copy
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import transformers
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from models.checkpoint import Checkpoint
from models.conversation import Role
from models.errors import UserError, gist
from models.media.budget import Bounds
from models.media.source import Media, View
from models.placement.parts import PartRole, Working

BREAK = "\ufdd0"  # a noncharacter: the prompt is tokenized in separate pieces on either side of it
Batch = dict[str, Any]  # host tensors for one pass through the vision tower
Put = Callable[[Tensor], Tensor]  # sends a host tensor to the card at work


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[str | View, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def views(self) -> list[View]:
        return [part for part in self.parts if isinstance(part, View)]


@dataclass
class Step:
    """One pass through the language model. The tensors are on the embedding's card."""

    embeds: Tensor  # [1, tokens, width]
    positions: Tensor  # [..., 1, tokens]
    cache: Any
    deep: Tensor | None  # [feature_depth - 1, tokens, width]: features for the first layers, zero at text
    send: Callable[[Tensor, torch.device], Tensor]


class Family:
    # The model's layout.
    model_types: ClassVar[tuple[str, ...]]
    auto_class: ClassVar[str] = "AutoModelForImageTextToText"
    vision: ClassVar[tuple[str, ...]] = ()  # every module between pixels and features
    vision_blocks: ClassVar[str] = ""
    renames: ClassVar[dict[str, str]] = {}  # module names in older releases of transformers
    head: ClassVar[str] = "lm_head"
    decoder: str = "model"
    norms: ClassVar[tuple[str, ...]] = ("norm",)  # what follows the last layer, inside the decoder

    # What it can do.
    sees: ClassVar[Literal["nothing", "one picture", "everything"]] = "everything"
    causal: ClassVar[bool] = True  # so the prompt can go through in chunks, and a prefix's cache be reused
    supports_flash: ClassVar[bool] = True
    pixels_per_token = 0  # where a picture's tokens follow its size
    least_picture = 0  # where they do not: how many it has
    feature_depth = 1  # the features of a token are this many embeddings wide

    processor: Any
    tokenizer: Any

    def __init__(self, checkpoint: Checkpoint, language_model: Checkpoint | None = None) -> None:
        self.checkpoint, self.language_model = checkpoint, language_model
        try:
            self.config: Any = self.read_config()
        except UserError:
            raise
        except Exception as error:  # transformers' validators raise their own kinds
            raise UserError(f"The model '{checkpoint.source}' has no readable config.json ({gist(error)}).") from None
        self.text: Any = self.config.get_text_config()

    @classmethod
    def accepts(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types

    def read_config(self) -> Any:
        if self.language_model:
            raise UserError(f"{self.checkpoint.name} has its own language model. Leave out --language-model.")
        return config_of(self.checkpoint)

    # For the planner, which has the config alone.

    @functools.cached_property
    def skeleton(self) -> Any:
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            return getattr(transformers, self.auto_class).from_config(config, trust_remote_code=False)

    @property
    def stacks(self) -> list[str]:
        """The lists of the language model's layers."""
        return [f"{self.decoder}.layers"]

    @property
    def block_lists(self) -> list[str]:
        return [*filter(None, [self.vision_blocks]), *self.stacks]

    @property
    def limit(self) -> int:
        """Attention here is always over the whole context, so a sliding window bounds it."""
        window = getattr(self.text, "sliding_window", None)
        return int(min(self.text.max_position_embeddings, window or self.text.max_position_embeddings))

    @property
    def unquantized(self) -> list[str]:
        if packing := self.checkpoint.packing:
            named = packing.get("llm_int8_skip_modules") or packing.get("modules_to_not_convert") or []
            spared = [] if self.checkpoint.quantized_by == "bitsandbytes" else self.vision
            return [*named, *(self.renames.get(name, name) for name in named), *spared, self.head]
        return [*self.vision, self.head, *(self.skeleton._keep_in_fp32_modules or ())]

    def role(self, name: str) -> PartRole:
        parent, _, last = name.rpartition(".")
        if parent and parent == self.vision_blocks:
            return "vision_block"
        if any(f"{name}.".startswith(f"{module}.") for module in self.vision):
            return "vision"
        if parent in self.stacks:
            return "layer"
        return "head" if name == self.head else "norm" if last in self.norms else "embedding"

    def rank(self, name: str) -> tuple[int, bool]:
        """Sorts parts into the order in which data flows through them."""
        role = self.role(name)
        if role in ("layer", "norm"):
            owners = [stack.rpartition(".")[0] + "." for stack in self.stacks]
            return next(i for i, owner in enumerate(owners) if name.startswith(owner)), role == "norm"
        return {"head": len(self.stacks), "embedding": -1}.get(role, -2), False

    @property
    def head_size(self) -> int:
        return int(getattr(self.text, "head_dim", None) or self.text.hidden_size // self.text.num_attention_heads)

    @property
    def kv_heads(self) -> int:
        return int(getattr(self.text, "num_key_value_heads", None) or self.text.num_attention_heads)

    def kv_per_token(self, layer: str) -> int:
        return 2 * self.kv_heads * self.head_size

    def layer_working(self, layer: str, item: int, fixed: int, quantized: bool) -> Working:
        """Counts the tensors that are alive together at each stage of a layer; `item` is one number's bytes."""
        width, queries = self.text.hidden_size, self.text.num_attention_heads * self.head_size
        gated = hasattr(self.text, "intermediate_size")
        inner = self.text.intermediate_size if gated else self.text.ffn_dim
        held = (2 + self.feature_depth) * width * item + 4 * self.head_size * item + 64  # inputs, rotary tables, ids
        norm = 2 * width * item + 3 * width * 4
        attention = (width + 5 * queries + 2 * self.kv_per_token(layer)) * item + 2 * queries * 4 * (item < 4)
        feed_forward = (2 * width + (3 if gated else 2) * inner) * item + quantized * 4 * inner
        return Working(
            fixed, per_chunk_token=held + max(norm, attention, feed_forward), per_context_token=8 * (not gated)
        )

    def vision_bytes(self, item: int) -> int:
        """The vision side's working memory for each token that comes out of it."""
        raise NotImplementedError

    # For the engine: loading.

    def open(self, folders: list[Path], trust_remote_code: bool) -> None:
        """Load the processor and tokenizer. `folders` holds the checkpoint's, then any language model's."""
        self.processor = transformers.AutoProcessor.from_pretrained(folders[0], trust_remote_code=trust_remote_code)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def load(self, folders: list[Path], **options: Any) -> Any:
        return load_whole(getattr(transformers, self.auto_class), folders[0], self.checkpoint.name, **options)

    def generation_config(self, model: Any) -> Any:
        return model.generation_config

    # For the engine: the prompt.

    def view(self, media: Media, bounds: Bounds, question: str) -> View:
        """The most of an attachment that stays within the bounds, or else the least that the model can take."""
        raise NotImplementedError

    def placeholder(self, view: View) -> str:
        """What the chat template leaves where a view goes."""
        raise NotImplementedError

    def markup(self, view: View) -> str:
        """What replaces the placeholder, with one feature token for each of the view's equal runs of them."""
        return self.placeholder(view)

    @property
    def feature_ids(self) -> set[int]:
        return set()

    def render(self, turns: list[Turn]) -> str:
        messages = [
            {
                "role": turn.role,
                "content": [
                    {"type": "text", "text": p} if isinstance(p, str) else {"type": p.kind} for p in turn.parts
                ],
            }
            for turn in turns
        ]
        return self.apply_template(messages)

    def apply_template(self, messages: list[dict[str, Any]]) -> str:
        try:
            return str(self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except (TemplateError, ValueError) as error:
            raise UserError(f"The model's chat template refused the conversation ({gist(error)}).") from None

    def tokens(self, turns: list[Turn]) -> tuple[list[int], list[bool]]:
        """The prompt's ids, and which of them features take the place of."""
        views = [view for turn in turns for view in turn.views]
        rest, text, runs = self.render(turns), "", []
        for view in views:
            before, found, rest = rest.partition(self.placeholder(view))
            if not found:
                raise UserError(f"The model's chat template has no place for '{view.media.attachment.name}'.")
            text += before + self.markup(view)
            count = sum(token in self.feature_ids for token in self.tokenize(self.markup(view)))
            runs += [view.tokens // count] * count
        features, lengths = self.feature_ids, iter(runs)
        ids = [i for token in self.tokenize(text + rest) for i in [token] * (next(lengths) if token in features else 1)]
        return ids, [token in features for token in ids]

    def cost(self, view: View) -> int:
        """A view's tokens, with the text around them."""
        return view.tokens + len(self.tokenize(self.markup(view)))

    def tokenize(self, text: str) -> list[int]:
        pieces = self.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False)["input_ids"]
        return [token for piece in pieces for token in piece]

    def as_plain_text(self, text: str) -> str:
        """Breaks up anything in a user's text that the tokenizer or the processor would take for a control token."""
        text = text.encode(errors="replace").decode().replace(BREAK, "")
        return self._controls.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)

    @functools.cached_property
    def _controls(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        names = {token.content for token in added if token.special or token.content.startswith("<")}
        names.add(str(getattr(self.processor, "video_token", "<video>")))
        return re.compile("|".join(map(re.escape, sorted(names))))

    def positions(self, model: Any, ids: list[int], views: list[View]) -> Tensor:
        """[..., 1, tokens], on the host. The answer's tokens count on from the largest."""
        return torch.arange(len(ids))[None]

    # For the engine: the arithmetic.

    def batches(self, view: View, frames: Iterator[Image.Image], tokens: int) -> Iterator[Batch]:
        """The frames, ready for the tower, in batches of up to so many tokens where they can be divided."""
        raise NotImplementedError

    def encode(self, tower: dict[str, Any], batch: Batch, put: Put) -> Tensor:
        """[tokens, feature_depth * width]. `tower` has the modules named in `vision`, or copies of them."""
        raise NotImplementedError

    def embed(self, model: Any, ids: Tensor) -> Tensor:
        return model.get_input_embeddings()(ids)

    def run(self, model: Any, step: Step) -> Tensor:
        """The hidden state of the step's last token: [1, 1, width]."""
        decoder = model.get_submodule(self.decoder)
        output = decoder(inputs_embeds=step.embeds, position_ids=step.positions, cache=step.cache, use_cache=True)
        return output.last_hidden_state[:, -1:].clone()

    def logits(self, model: Any, hidden: Tensor) -> Tensor:
        return model.get_submodule(self.head)(hidden)


def config_of(checkpoint: Checkpoint) -> Any:
    """Always transformers' own class: a checkpoint's `auto_map` is never followed."""
    values = copy.deepcopy({key: value for key, value in checkpoint.config.items() if key != "auto_map"})
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)


def load_whole(model_class: Any, folder: Path, name: str, **options: Any) -> Any:
    """`from_pretrained`, except that a weight which the checkpoint lacks is an error, not a random layer."""
    model, info = model_class.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    if lacking := sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]):
        raise UserError(
            f"{name} lacks {len(lacking)} of the model's weights, or has them in another shape: "
            f"{', '.join(lacking[:4])}. Download it again, or check that it matches its config."
        )
    return model


def in_batches(frames: Iterator[Image.Image], size: int) -> Iterator[list[Image.Image]]:
    while batch := [frame for _, frame in zip(range(size), frames, strict=False)]:
        yield batch


def batch_groups(groups: int, fitting: int) -> int:
    """Groups of frames in a batch: as many as fit, but leaving a dozen batches to share among the cards."""
    return max(1, min(fitting, groups // 12))
