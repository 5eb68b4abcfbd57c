"""What the planner asks of a family, given the config alone. The answers here suit a Llama-like decoder."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers

from ..checkpoints.adapter import Adapter, read_adapter
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import config_for_layer
from ..checkpoints.processor_files import template_of
from ..errors import UserError, gist
from ..media.fit.fitter import Sees
from ..notes import Text
from ..placement.footprint import PartRole, VideoCost, Working
from ..thinking import Mode, Thinking, levels_in
from .adapted import match_adapter
from .draft_head import DraftHead
from .names import Names, is_within
from .weights import Weights


@dataclass(frozen=True)
class LayerStyle:
    """How a family's layers differ from LLaMA's, where they are alike enough for the engine's fused layer."""

    zero_centered_norms: bool = False  # a norm multiplies by one plus its weight
    gated_attention: bool = False  # each head's query is followed by a gate for its output


class Anatomy:
    # The model's layout.
    model_types: ClassVar[tuple[str, ...]]
    auto_class: str = "AutoModelForImageTextToText"
    vision: ClassVar[tuple[str, ...]] = ()  # every module between pixels and features
    vision_blocks: ClassVar[str] = ""
    renames: ClassVar[dict[str, str]] = {}  # module names in older releases of transformers
    together: ClassVar[dict[str, str]] = {}  # parts that must be on another's card, though they share no weights
    head: ClassVar[str] = "lm_head"
    decoder: str = "model"
    norms: ClassVar[tuple[str, ...]] = ("norm",)  # what follows the last layer, inside the decoder
    text_prefix: ClassVar[str] = ""  # where the language model goes, if it is loaded from a checkpoint of its own

    # What it can do.
    sees: Sees = "everything"
    batched: ClassVar[bool] = True  # by our engine. Otherwise stock `generate` answers, with its own attention
    causal: ClassVar[bool] = True  # so the prompt can go through in chunks, and a prefix's cache be reused
    supports_flash: ClassVar[bool] = True
    windowed_tower: ClassVar[bool] = False  # its attention can take all windows or frames at once, with their bounds
    vllm_can: ClassVar[tuple[str, ...]] = ("run", "pipeline")  # and "video", and "whole towers": one on each card
    vllm_tool_parser: ClassVar[str] = ""  # where the template has a place for tools
    vllm_reasoning_parser: ClassVar[str] = ""  # for those of its models whose template can open a think block
    knows_qwen_tools: ClassVar[bool] = False  # it was trained on Qwen2.5's format, which its template leaves out
    pixels_per_token = 0  # where a picture's tokens follow its size
    least_picture = 0  # where they do not: how many it has
    patches_per_token: float = 1  # that go through the tower's blocks
    feature_depth = 1  # the features of a token are this many embeddings wide

    def __init__(self, checkpoint: Checkpoint, language_model: Checkpoint | None = None) -> None:
        self.checkpoint, self.language_model = checkpoint, language_model
        self.text_checkpoint = language_model or checkpoint  # the one that may come quantized
        try:
            self.config: Any = self.read_config()
        except UserError:
            raise
        except Exception as error:  # transformers' validators raise their own kinds
            raise UserError(
                "The model '{model}' has no readable config.json ({cause}).", model=checkpoint.source, cause=gist(error)
            ) from None
        self.text: Any = self.config.get_text_config()

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def published_template(self) -> str:
        """The chat template in the checkpoint's files, or "" if those have not been downloaded."""
        folders = (one.folder or one.snapshot for one in (self.checkpoint, self.checkpoint.base) if one)
        return next(filter(None, (template_of(folder) for folder in folders if folder)), "")

    @property
    def published_thinking(self) -> Thinking:
        """How the model thinks, as far as that can be told without loading its template."""
        if not (template := self.published_template):
            return Thinking.by_name(self.name)
        mode: Mode = "switch" if "enable_thinking" in template else "always" if "<think>" in template else "never"
        return Thinking(mode, levels=levels_in(template))

    @classmethod
    def accepts(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") in cls.model_types

    def read_config(self) -> Any:
        if self.language_model:
            raise UserError("{model} has its own language model.[ Leave out {@language_model}.]", model=self.name)
        return config_of(self.checkpoint)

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
        positions = self.stretched(self.text.max_position_embeddings)
        return int(min(positions, window or positions))

    def stretched(self, positions: int) -> int:
        """Gives the positions that the rotary embedding covers. Those who scale it seldom raise the config's limit."""
        rope = getattr(self.text, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("yarn", "linear"):
            return positions
        trained = rope.get("original_max_position_embeddings") or positions
        return max(positions, int(trained * (rope.get("factor") or 1)))

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.skeleton, self.renames, "language_model.")

    @functools.cached_property
    def adapter(self) -> Adapter:
        """The adapter under the model's own names. It is empty if the checkpoint is a whole model."""
        adapter = read_adapter(self.checkpoint)
        if not adapter.loras:
            return adapter
        return match_adapter(adapter, self.skeleton, self.names, self.checkpoint.whole.name, self.head)

    @property
    def vocabulary(self) -> int:
        """An adapter may have added tokens."""
        head = self.adapter.replaced.get(f"{self.head}.weight")
        return int(self.text.vocab_size if head is None else len(head))

    @functools.cached_property
    def weights(self) -> Weights | None:
        """The language model's checkpoint, mapped into memory, or None if it has not been downloaded."""
        files = self.text_checkpoint.weights_at_hand()
        config = self.text_checkpoint.quantization_config
        return Weights(files, config, self.names, self.text_prefix, self.is_in_draft_head) if files else None

    @property
    def has_draft_head(self) -> bool:
        """Whether the checkpoint has a head that can draft. Its files say so, or until they are here its config."""
        return False

    def is_in_draft_head(self, name: str) -> bool:
        return False

    def new_draft_head(self, config: Any) -> DraftHead:
        """Builds the head on the meta device, from the language model's config."""
        raise NotImplementedError

    @property
    def unquantized(self) -> list[str]:
        """The modules that --quantize leaves at full size."""
        return [*self.vision, self.head, *(self.skeleton._keep_in_fp32_modules or ())]

    @property
    def plain_in_checkpoint(self) -> list[str]:
        """The modules that a quantized checkpoint holds at full size. Its files say which, or until then its config."""
        if self.weights:
            spared = self.vision if self.language_model else ()
            return [*spared, *self.names.linears_not_packed(list(self.weights.stored), self.head)]
        return self.skipped_by_config

    @property
    def skipped_by_config(self) -> list[str]:
        return [name for name in (*self.names.linears, *self.names.experts) if name not in self.declared_schemes]

    @functools.cached_property
    def declared_schemes(self) -> dict[str, dict[str, Any]]:
        """Maps each module that the config says is quantized to the config as it holds for that module."""
        stored = self.text_checkpoint.quantization_config
        lists = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore", "ignored_layers")
        named = set(self.names.linears_matching([name for key in lists for name in stored.get(key) or ()]))
        spared = self.vision if self.language_model or self.text_checkpoint.stored_as in ("gptq", "awq") else ()
        schemes = {
            name: config_for_layer(stored, self.names.older(name.removeprefix(self.text_prefix)))
            for name in (*self.names.linears, *self.names.experts)
            if name not in named and not is_within(name, [*spared, self.head])
        }
        return {name: scheme for name, scheme in schemes.items() if scheme}

    @functools.cached_property
    def scales_activations(self) -> bool:
        weights = self.weights if self.text_checkpoint.stored_as == "awq" else None
        return bool(weights and any(is_within(name, self.stacks) for name in weights.activation_scales))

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
    def uncapturable(self) -> str:
        """Why its decode step cannot be a CUDA graph, or "" if it can."""
        if (getattr(self.text, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
            return Text("this model's rotary embedding makes the host check the length in every step")
        return ""

    @property
    def layer_style(self) -> LayerStyle | None:
        """The style of the model's layers, or None if they cannot be fused."""
        is_like_llama = self.text.model_type.startswith(("llama", "qwen"))
        has_plain_silu = is_like_llama and self.text.hidden_act == "silu" and not self.scales_activations
        return LayerStyle() if self.batched and has_plain_silu else None

    @property
    def chunked(self) -> bool:
        """Whether a prompt goes through in chunks."""
        return self.causal

    @property
    def shares_prefill(self) -> bool:
        """An encoder would attend across prompts, and a dynamic rotary embedding would go by the longest of them."""
        return self.causal and not self.uncapturable

    @property
    def most_drafted(self) -> int:
        """The most drafted tokens that one step can verify. With them, a step's rows are a power of two."""
        return 7 if self.batched and self.shares_prefill else 0

    @property
    def video_cost(self) -> VideoCost:
        """By default a model is shown one frame, or none if it has no tower."""
        return VideoCost(1, 1, self.least_picture, self.least_picture) if self.least_picture else VideoCost()

    @property
    def heads(self) -> int:
        return int(self.text.num_attention_heads)

    @property
    def head_size(self) -> int:
        return int(getattr(self.text, "head_dim", None) or self.text.hidden_size // self.text.num_attention_heads)

    @property
    def kv_heads(self) -> int:
        return int(getattr(self.text, "num_key_value_heads", None) or self.text.num_attention_heads)

    @property
    def feed_forward_width(self) -> int:
        return int(getattr(self.text, "intermediate_size", None) or self.text.ffn_dim)

    @property
    def tower_cuts(self) -> tuple[int, ...]:
        """The sizes that tensor parallel must divide to cut the vision tower."""
        vision_config = self.config.vision_config if self.vision else None
        return (vision_config.num_attention_heads, vision_config.intermediate_size) if vision_config else ()

    def kv_per_token(self, layer: str) -> int:
        return 2 * self.kv_heads * self.head_size

    def window_size(self, layer: str) -> int:
        """The numbers that a layer with a sliding window keeps for each sequence."""
        return 0

    def attention_cost(self, layer: str) -> tuple[int, int]:
        """A layer's operations for each key that a token attends to, and its window, or 0 if it has none."""
        return 4 * self.heads * self.head_size if self.kv_per_token(layer) else 0, 0

    def is_in_tower_blocks(self, part: str) -> bool:
        """Whether every patch goes through a part of the vision side."""
        return self.role(part) == "vision_block"

    def recurrent_state(self, layer: str, item: int) -> int:
        """The bytes that a layer keeps for each sequence, whatever its length."""
        return 0

    def layer_working(self, layer: str, item: int, fixed: int) -> Working:
        """Counts the tensors that are alive together at each stage of a layer; `item` is one number's bytes."""
        width, queries = self.text.hidden_size, self.text.num_attention_heads * self.head_size
        gated, inner = hasattr(self.text, "intermediate_size"), self.feed_forward_width
        held = (2 + self.feature_depth) * width * item + 4 * self.head_size * item + 64  # inputs, rotary tables, ids
        norm = 2 * width * item + 3 * width * 4
        attention = (width + 5 * queries + 2 * self.kv_per_token(layer)) * item + 2 * queries * 4 * (item < 4)
        feed_forward = 2 * width * item + inner * (3 if gated else 2) * item
        most = max(norm, attention, feed_forward)
        return Working(fixed, per_chunk_token=held + most, per_sequence=held + most, per_context_token=8 * (not gated))

    def sees_the_prompt(self, part: str) -> bool:
        """Whether a prompt's chunks go through this part, and not only an answer's tokens."""
        return True

    def tower_working(self, item: int, fixed: int) -> Working:
        return Working(fixed, per_picture_token=self.vision_bytes(item))

    def vision_bytes(self, item: int) -> int:
        """The vision side's working memory for each token that comes out of it."""
        raise NotImplementedError


def config_of(checkpoint: Checkpoint) -> Any:
    """Always transformers' own class: a checkpoint's `auto_map` is never followed."""
    values = checkpoint.model_config()
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
