"""The parts and the memory of a model that has no family, read from its modules on the meta device."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.models.auto import modeling_auto

from ..errors import UserError, gist
from ..notes import Text
from ..placement.footprint import PartRole, VideoCost, Working
from .anatomy import Anatomy
from .names import is_within

WITH_PICTURES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TEXT_ONLY = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
PATCHES_PER_TOKEN = 3  # for each token of the context, the plan has room for so many patches in the vision tower
LONGEST_FIXED_WINDOW = 4096  # a longer window may exceed the context, so its cache is counted by the token
USUAL_CONTEXT, USUAL_PATCHES = 2048, 4096  # where a config names no limit, or no size for a picture
CHUNKS_UNDER_WAY = 4  # the most that the host issues ahead of the last card
MASKS_UNDER_WAY = CHUNKS_UNDER_WAY + 1  # of a byte for each pair of tokens
POSITION_BYTES = 128  # of each token's ids, types and positions
SLICE_PATCHES = 4096  # that go through a block of the tower at once, unless one picture has more
FPS, USUAL_FRAMES, USUAL_TOKENS = 1.0, 32, 256  # of a video, and of a picture, where nothing names another number
PICTURE_TOKENS = ("vision_soft_tokens_per_image", "mm_tokens_per_image", "image_seq_length")
# The types that vLLM 0.36 knows and cannot cut into stages.
NO_PIPELINE = ("deepseek_v32", "gemma3n", "gemma3n_text", "idefics3", "mamba2", "paddleocr_vl", "zamba2")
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
    causal = False  # which is not known, so nothing is drafted or shared
    may_chunk = True  # until that has failed its test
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
    def chunked(self) -> bool:
        return self.may_chunk and self._can_chunk

    @functools.cached_property
    def _can_chunk(self) -> bool:
        """Chunks need a cache of the usual kind, and features that can be made ahead of the prompt."""
        model = self.skeleton
        takes_features = self.sees == "nothing" or model._supports_mm_encoder_outputs()
        has_cache = model._supports_default_dynamic_cache() and bool(self._cache_layers)
        is_decoder = not self.config.is_encoder_decoder
        return takes_features and has_cache and is_decoder and not self.uncapturable

    @property
    def keeps_pictures_whole(self) -> bool:
        """A model that makes masks of its own may let a picture's tokens see each other."""
        return self.sees != "nothing" and hasattr(type(self.skeleton), "create_masks_for_generate")

    @property
    def vllm_can(self) -> tuple[str, ...]:  # type: ignore[override]
        """vLLM itself refuses a model that it does not know."""
        abilities = {"run": True, "pipeline": self.config.model_type not in NO_PIPELINE, "video": bool(self.vision)}
        return tuple(name for name, has_it in abilities.items() if has_it)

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
        """The plan counts a state twice, but a snapshot is taken only with chunks."""
        config, cache = self._layer(layer)
        size = first_of(config, "state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim", default=16)
        state = 4 * self._widest(layer) * size if hasattr(cache, "conv_states") else 0
        return state if self.chunked else state // 2

    def window_size(self, layer: str) -> int:
        return self._window(layer) * self._kv_width(layer)

    # Speed, and what vLLM must divide.

    def _heads(self, layer: str) -> tuple[int, int]:
        """A layer's attention heads, and their size."""
        config, _ = self._layer(layer)
        heads = first_of(config, "num_attention_heads", default=1)
        return heads, first_of(config, "qk_head_dim", "head_dim", default=self.text.hidden_size // heads)

    def attention_cost(self, layer: str) -> tuple[int, int]:
        is_attention = isinstance(self._layer(layer)[1], DynamicLayer)
        return 4 * math.prod(self._heads(layer)) if is_attention else 0, self._window(layer)

    def _in_every_layer(self, *names: str, default: int = 0) -> int:
        """The greatest number that divides a size of every layer."""
        count = len(self.skeleton.get_submodule(self.stacks[0]))
        configs = (self._layer(f"{self.stacks[0]}.{index}")[0] for index in range(count))
        return math.gcd(*(first_of(config, *names, default=default) for config in configs))

    @property
    def heads(self) -> int:
        return self._in_every_layer("num_attention_heads", default=1)

    @property
    def head_size(self) -> int:
        return self._in_every_layer("head_dim", default=self.text.hidden_size // self.heads)

    @property
    def kv_heads(self) -> int:
        return self._in_every_layer("num_key_value_heads", default=self.heads)

    @property
    def feed_forward_width(self) -> int:
        return self._in_every_layer("moe_intermediate_size", "intermediate_size", "ffn_dim")

    @property
    def tower_cuts(self) -> tuple[int, ...]:
        return (first_of(self.vision_config, "num_attention_heads", "num_heads"),) if self.vision else ()

    @property
    def picture_tokens(self) -> int:
        return first_of(self.config, *PICTURE_TOKENS, default=USUAL_TOKENS)

    @property
    def video_cost(self) -> VideoCost:
        return VideoCost(FPS, USUAL_FRAMES, self.picture_tokens, self.picture_tokens) if self.vision else VideoCost()

    @property
    def patches_per_token(self) -> float:  # type: ignore[override]
        return first_of(self.vision_config, "pooling_kernel_size", "spatial_merge_size", default=2) ** 2

    def is_in_tower_blocks(self, part: str) -> bool:
        return "audio" not in part

    # Working memory.

    def _widest(self, layer: str) -> int:
        return max(max(w.shape[-2:]) for w in self.skeleton.get_submodule(layer).parameters() if w.dim())

    def layer_working(self, layer: str, item: int, fixed: int) -> Working:
        """A chunk, or else the whole prompt, goes through beside its masks."""
        (config, cache), width, widest = self._layer(layer), self.text.hidden_size, self._widest(layer)
        heads, size = self._heads(layer)
        own_inputs = first_of(config, "hidden_size_per_layer_input") * first_of(config, "num_hidden_layers")
        streams = first_of(config, "altup_num_inputs", "hc_mult", default=1)
        held = (5 * streams * width + 4 * own_inputs + 8 * size + 2 * self._kv_width(layer)) * item + 128
        attention = heads * size * (5 * item + 8) + 2 * self._kv_width(layer) * item
        experts = first_of(config, *EXPERTS_PER_TOKEN)
        expert_width = first_of(config, "moe_intermediate_size", "expert_intermediate_size", default=widest)
        feed_forward = widest * 4 * item + experts * (4 * expert_width * item + 3 * width * 4)
        fixed += experts * 3 * expert_width * width * item  # one token's experts are copied
        recurrence = 16 * widest * 4 * hasattr(cache, "conv_states")
        logits = 0 if self.skeleton._supports_logits_to_keep() else 2 * self.text.vocab_size * item
        token = held + max(attention, feed_forward + 2 * width * item, 4 * width * 4, recurrence, logits)
        if self.chunked:
            return self._in_chunks(layer, item, fixed, token)
        # The first layer lies beside the tower, whose pixels and outputs `generate` keeps to the end.
        if self.vision and layer.endswith(".0"):
            token = max(token + PATCHES_PER_TOKEN * self._kept_per_patch(item), self.vision_bytes(item) // 2)
        return Working(fixed, per_chunk_token=token, per_context_pair=self._bytes_per_pair(heads, item))

    def _in_chunks(self, layer: str, item: int, fixed: int, token: int) -> Working:
        """Every chunk after the first has a mask. A cache is copied as it grows, and eager attention expands it."""
        (config, cache), (heads, size) = self._layer(layer), self._heads(layer)
        is_eager = self.text_attention == "eager"
        keys = self._kv_width(layer) * item + (2 * heads * size * item if is_eager else 0)
        pair = max(self._bytes_per_pair(heads, item), 4 + item) + MASKS_UNDER_WAY
        if hasattr(cache, "compressed_states"):  # an indexer scores the keys first
            pair += 12 * first_of(config, "indexer_n_heads", "index_n_heads", default=heads)
        window = self._window(layer)
        return Working(
            fixed + window * keys,
            per_chunk_token=token + 2 * CHUNKS_UNDER_WAY * self.text.hidden_size * item,
            least_chunk=self.picture_tokens if self.keeps_pictures_whole else 0,
            per_context_token=POSITION_BYTES + (0 if window else keys),
            per_context_pair=pair,
        )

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

    @property
    def _towers(self) -> list[Any]:
        built = self.skeleton.config
        towers = [tower for name in built.sub_configs if hasattr(tower := getattr(built, name), "patch_size")]
        return towers or [self.vision_config]

    def tower_blocks(self, model: Any) -> list[nn.Module]:
        """Lists the blocks that take a batch of pictures. Others take all pictures' patches in one row."""
        lists = [
            one
            for name, one in model.named_modules()
            if isinstance(one, nn.ModuleList) and is_within(name, self.vision)
        ]
        blocks = [
            block for one in lists for block in one if any("Attention" in type(m).__name__ for m in block.children())
        ]
        is_packed = any("cu_seqlens" in inspect.signature(block.forward).parameters for block in blocks)
        return [] if is_packed else blocks

    def tower_working(self, item: int, fixed: int) -> Working:
        """With chunks, a block works on a slice of the pictures at a time, beside its input and output for all."""
        if not (self.chunked and self.tower_blocks(self.skeleton)):
            return super().tower_working(item, fixed)
        patch = max(map(self._between_blocks, self._towers))
        patches = max(SLICE_PATCHES, *map(_picture_patches, self._towers))
        return Working(
            fixed,
            per_picture_token=self._for_a_picture_token(patch, item),
            per_sliced_token=2 * PATCHES_PER_TOKEN * max(self._tower_block(tower, item) for tower in self._towers),
            slice_tokens=math.ceil(patches / (2 * PATCHES_PER_TOKEN)),
        )

    def _between_blocks(self, tower: Any) -> int:
        """For each patch: its row of a mask, and two float32 copies for pooling, which exceed a block's output."""
        width = first_of(tower, "embed_dim", "hidden_size", default=self.text.hidden_size)
        return width * 8 + _picture_patches(tower)

    def vision_bytes(self, item: int) -> int:
        return self._for_a_picture_token(max(self._tower_block(tower, item) for tower in self._towers), item)

    def _for_a_picture_token(self, patch: int, item: int) -> int:
        """Every frame goes through at once, so the plan's largest picture, half of the context, stands for all."""
        patch = self._kept_per_patch(item) + max(patch, 3 * self.patch_values * item)
        return 2 * (PATCHES_PER_TOKEN * patch + (2 if self.chunked else 4) * self.text.hidden_size * item)

    def _tower_block(self, tower: Any, item: int) -> int:
        """One block's working memory for each patch, with its row of a mask, or of every head's scores."""
        width = first_of(tower, "embed_dim", "hidden_size", default=self.text.hidden_size)
        inner = first_of(tower, "intermediate_size", "mlp_dim", default=4 * width)
        holds_scores = tower._attn_implementation == "eager" or getattr(tower, "use_rel_pos", False)
        heads = first_of(tower, "num_attention_heads", "num_heads", default=16)
        row = _picture_patches(tower) * (heads * (2 * item + 8) if holds_scores else 1)
        return (5 * width + max(3 * inner, 6 * width)) * item + 4 * width * 4 + row


def _picture_patches(tower: Any) -> int:
    return (first_of(tower, "image_size") // first_of(tower, "patch_size", default=14)) ** 2 or USUAL_PATCHES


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
