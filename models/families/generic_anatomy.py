"""The parts and the memory of a model that has no family, read from its modules on the meta device."""

import functools
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.models.auto import modeling_auto

from ..errors import UserError, gist
from ..notes import Note, Text
from ..placement.footprint import PartRole, Working
from .anatomy import Anatomy

WITH_PICTURES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TEXT_ONLY = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
PATCHES_PER_TOKEN = 3  # for each token of the context, the plan has room for so many patches in the vision tower
LONGEST_FIXED_WINDOW = 4096  # a longer window may exceed the context, so its cache is counted by the token
USUAL_CONTEXT, USUAL_PATCHES = 2048, 4096  # where a config names no limit, or no size for a picture
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")  # the configs' names for one number


def first_of(config: Any, *names: str, default: int = 0) -> int:
    """The first of the attributes that the config has. Of a list, the largest."""
    for name in names:
        if value := getattr(config, name, None):
            return int(max(value) if isinstance(value, list | tuple) else value)
    return default


class GenericAnatomy(Anatomy):
    model_types = ()
    batched = False
    causal = False  # stock `generate` reads the whole prompt at once
    vllm_can = ()
    norms = ("norm", "norm_f", "ln_f", "final_norm", "final_layernorm", "final_layer_norm")

    def __init__(self, *checkpoints: Any) -> None:
        super().__init__(*checkpoints)
        kind = self.config.model_type
        self.auto_class = "AutoModelForImageTextToText" if kind in WITH_PICTURES else "AutoModelForCausalLM"
        is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
            self.config, "is_decoder", False
        )
        if kind not in WITH_PICTURES and (self.config.is_encoder_decoder or is_encoder):
            raise UserError(
                "{model} is a model of type '{kind}', which is not supported: it does not continue a text.",
                model=self.name,
                kind=kind,
            )
        has_tower = kind in WITH_PICTURES and bool(getattr(self.config, "vision_config", self.text is not self.config))
        self.sees = "all at once" if has_tower else "nothing"
        self.pixels_per_token = int(has_tower)  # unknown, and the least that lets a picture follow the context
        self.vision_config = getattr(self.config, "vision_config", None) or self.config

    @classmethod
    def accepts(cls, config: dict[str, Any]) -> bool:
        return config.get("model_type") in (*WITH_PICTURES, *TEXT_ONLY)

    def read_config(self) -> Any:
        """JSON has no infinity, so transformers writes the one in a Mamba layer's config as an object."""
        values = transformers.PreTrainedConfig._decode_special_floats(self.checkpoint.config)
        self.checkpoint.config.update(values)
        return super().read_config()

    @property
    def notes(self) -> list[Note]:
        return [
            Note(
                "Models of type '{kind}' have no family here, so transformers' own generate answers, with its own "
                "attention: one request at a time, with no batching, CUDA graphs or overlap of the cards, and each "
                "follow-up reads the whole conversation again.",
                "no_family",
                kind=self.config.model_type,
            )
        ]

    def cannot_run(self, cause: object) -> UserError:
        return UserError(
            "{model}, of type '{kind}', cannot be run here ({cause}).[ Serve it with another engine, and name that "
            "with {@backend:URL}.]",
            model=self.name,
            kind=self.config.model_type,
            cause=cause,
        )

    # The layout.

    @functools.cached_property
    def skeleton(self) -> Any:
        try:
            model = super().skeleton
        except Exception as error:  # a package is missing, or the config does not hold together
            raise self.cannot_run(gist(error)) from None
        if not model.can_generate() or not (first_of(self.text, "hidden_size") and first_of(self.text, "vocab_size")):
            raise self.cannot_run(Text("it has no language model of the usual kind"))
        return model

    @functools.cached_property
    def stacks(self) -> list[str]:
        """The heaviest list of modules in the language model."""
        inside = set(self.skeleton.get_decoder().modules())
        lists = {
            name: (module in inside, sum(weight.numel() for weight in module.parameters()))
            for name, module in self.skeleton.named_modules()
            if isinstance(module, nn.ModuleList) and not any(word in name for word in ("vision", "visual", "audio"))
        }
        if not lists:
            raise self.cannot_run(Text("it has no language model of the usual kind"))
        return [max(lists, key=lists.__getitem__)]

    @functools.cached_property
    def head(self) -> str:  # type: ignore[override]
        head = self.skeleton.get_output_embeddings()
        return next((name for name, module in self.skeleton.named_modules() if module is head), "lm_head")

    @functools.cached_property
    def vision(self) -> tuple[str, ...]:  # type: ignore[override]
        """All that lies outside the language model, such as a tower for sound too."""
        if self.sees == "nothing":
            return ()
        outside = _outside(self.skeleton, "", [self.stacks[0].rpartition(".")[0], self.head])
        modules, embedding = dict(self.skeleton.named_modules()), self.skeleton.get_input_embeddings()
        return tuple(name for name in outside if modules.get(name) is not embedding)

    def role(self, name: str) -> PartRole:
        role = "head" if self.head.startswith(f"{name}.") else super().role(name)
        is_elsewhere = name.rpartition(".")[0] != self.stacks[0].rpartition(".")[0]
        return "embedding" if role == "norm" and is_elsewhere else role

    def rank(self, name: str) -> tuple[int, bool]:
        return ("vision", "embedding", "layer", "norm", "head").index(self.role(name)), False

    @property
    def limit(self) -> int:
        names = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
        return self.stretched(max(first_of(self.text, *names), 0) or USUAL_CONTEXT)

    # The cache.

    @functools.cached_property
    def _cache_layers(self) -> list[Any]:
        try:
            return list(DynamicCache(config=self.skeleton.config).layers)
        except (AttributeError, KeyError, ValueError):  # it keeps a cache of its own kind
            return []

    def _layer(self, layer: str) -> tuple[Any, Any]:
        """A layer's config, and its part of an empty cache."""
        index = int(layer.rpartition(".")[2])
        config = self.text.per_layer_config[index] if getattr(self.text, "is_heterogeneous", False) else self.text
        return config, self._cache_layers[index] if index < len(self._cache_layers) else DynamicLayer()

    def _kv_width(self, layer: str) -> int:
        """The numbers in one token's keys and values."""
        config, cache = self._layer(layer)
        modules = dict(self.skeleton.get_submodule(layer).named_modules())
        if not isinstance(cache, DynamicLayer) or any(getattr(m, "is_kv_shared_layer", 0) for m in modules.values()):
            return 0
        keys = [m.out_features for name, m in modules.items() if name.endswith("k_proj") and isinstance(m, nn.Linear)]
        heads = first_of(config, "num_attention_heads", default=1)
        size = first_of(config, "qk_head_dim", "head_dim", default=config.hidden_size // heads)
        return 2 * (sum(keys) or first_of(config, "num_key_value_heads", default=heads) * size)

    def _window(self, layer: str) -> int:
        window = first_of(self._layer(layer)[1], "sliding_window")
        return window if window <= min(LONGEST_FIXED_WINDOW, self.limit // 2) else 0

    def kv_per_token(self, layer: str) -> int:
        return 0 if self._window(layer) else self._kv_width(layer)

    def recurrent_state(self, layer: str, item: int) -> int:
        """Counts a layer's state or sliding window, by half, since the plan adds a snapshot and none is taken."""
        config, cache = self._layer(layer)
        size = first_of(config, "state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim", default=16)
        state = 4 * self._widest(layer) * size if hasattr(cache, "conv_states") else 0
        return (state + self._window(layer) * self._kv_width(layer) * item) // 2

    # Working memory.

    def _widest(self, layer: str) -> int:
        return max(max(w.shape[-2:]) for w in self.skeleton.get_submodule(layer).parameters() if w.dim())

    def layer_working(self, layer: str, item: int, fixed: int) -> Working:
        """The whole prompt goes through at once, beside its masks."""
        (config, cache), width, widest = self._layer(layer), self.text.hidden_size, self._widest(layer)
        heads = first_of(config, "num_attention_heads", default=1)
        size = first_of(config, "qk_head_dim", "head_dim", default=width // heads)
        own_inputs = first_of(config, "hidden_size_per_layer_input") * first_of(config, "num_hidden_layers")
        streams = first_of(config, "altup_num_inputs", "hc_mult", default=1)
        held = (5 * streams * width + 4 * own_inputs + 8 * size + 2 * self._kv_width(layer)) * item + 128
        attention = heads * size * (5 * item + 8) + 2 * self._kv_width(layer) * item
        experts = first_of(config, *EXPERTS_PER_TOKEN)
        expert_width = first_of(config, "moe_intermediate_size", "expert_intermediate_size", default=widest)
        feed_forward = widest * 4 * item + experts * (4 * expert_width * item + 3 * width * 4)
        recurrence = 16 * widest * 4 * hasattr(cache, "conv_states")
        logits = 0 if self.skeleton._supports_logits_to_keep() else 2 * self.text.vocab_size * item
        token = held + max(attention, feed_forward + 2 * width * item, 4 * width * 4, recurrence, logits)
        # The first layer lies beside the tower, whose pixels and outputs `generate` keeps to the end.
        if self.vision and layer.endswith(".0"):
            token = max(token + PATCHES_PER_TOKEN * self._kept_per_patch(item), self.vision_bytes(item) // 2)
        return Working(fixed, per_chunk_token=token, per_context_pair=self._bytes_per_pair(heads, item))

    def _bytes_per_pair(self, heads: int, item: int) -> int:
        """SDPA needs no mask where attention is plainly causal. Eager attention holds every score."""
        if self.text_attention == "eager":
            return heads * (2 * item + 8) + 3 * item
        has_own_masks = hasattr(type(self.skeleton), "create_masks_for_generate")
        has_windows = any(getattr(layer, "is_sliding", False) for layer in self._cache_layers)
        return 4 + item if has_own_masks or has_windows else 0

    @property
    def text_attention(self) -> str:
        return str(self.skeleton.config.get_text_config()._attn_implementation)

    @property
    def patch_values(self) -> int:
        """The numbers in one patch of a picture."""
        return 3 * first_of(self.vision_config, "patch_size", default=14) ** 2

    def _kept_per_patch(self, item: int) -> int:
        width = first_of(self.vision_config, "embed_dim", "hidden_size", default=self.text.hidden_size)
        layers = first_of(self.vision_config, "num_hidden_layers", "depth")
        states = layers + 2 if hasattr(self.config, "vision_feature_layer") else 2
        return (self.patch_values + states * width) * item + 16

    def vision_bytes(self, item: int) -> int:
        """Every frame goes through at once, so the plan's largest picture, half of the context, stands for all."""
        built = self.skeleton.config
        towers = [tower for name in built.sub_configs if hasattr(tower := getattr(built, name), "patch_size")]
        block = max(self._tower_block(tower, item) for tower in towers or [self.vision_config])
        patch = self._kept_per_patch(item) + max(block, 3 * self.patch_values * item)
        return 2 * (PATCHES_PER_TOKEN * patch + 4 * self.text.hidden_size * item)

    def _tower_block(self, tower: Any, item: int) -> int:
        """One block's working memory for each patch, with its row of a mask, or of every head's scores."""
        width = first_of(tower, "embed_dim", "hidden_size", default=self.text.hidden_size)
        inner = first_of(tower, "intermediate_size", "mlp_dim", default=4 * width)
        patches = (first_of(tower, "image_size") // first_of(tower, "patch_size", default=14)) ** 2 or USUAL_PATCHES
        holds_scores = tower._attn_implementation == "eager" or getattr(tower, "use_rel_pos", False)
        heads = first_of(tower, "num_attention_heads", "num_heads", default=16)
        row = patches * (heads * (2 * item + 8) if holds_scores else 1)
        return (5 * width + max(3 * inner, 6 * width)) * item + 4 * width * 4 + row


def _outside(module: nn.Module, prefix: str, paths: list[str]) -> Iterator[str]:
    """The largest modules, and the bare parameters, that neither are nor hold any of the paths."""
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if (path := prefix + name) in paths:
            continue
        if any(other.startswith(f"{path}.") for other in paths):
            yield from _outside(child, f"{path}.", paths)
        else:
            yield path
