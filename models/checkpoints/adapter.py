"""What a LoRA adapter's files hold, by the names under which its layers were trained."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..errors import UserError
from .checkpoint import Checkpoint
from .files import ADAPTER_WEIGHTS, TRAINED_BESIDE, read_tensors

UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
# These take the adapter's first values out of the base's weights. peft can repeat only the first two without data.
SUBTRACTING_INITS, UNREPEATABLE_INITS = ("pissa", "olora"), ("corda", "astra", "loftq", "lora_ga")
WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer"
    r"|token_adapter|modules_to_save(\.default)?)\."
)
LORA_KEY = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")


@dataclass
class Lora:
    """One layer's update."""

    alpha: float
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by peft's names: lora_A, lora_B, lora_B.bias and so on

    @property
    def down(self) -> Tensor | None:
        return self.tensors.get("lora_A", self.tensors.get("lora_embedding_A"))

    @property
    def up(self) -> Tensor | None:
        return self.tensors.get("lora_B", self.tensors.get("lora_embedding_B"))

    @property
    def magnitude(self) -> Tensor | None:
        """DoRA's length for each output's row."""
        return self.tensors.get("lora_magnitude_vector")


@dataclass
class Adapter:
    name: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    loras: dict[str, Lora] = field(default_factory=dict)  # by module
    replaced: dict[str, Tensor] = field(default_factory=dict)  # by parameter: what was trained whole
    token_rows: dict[str, tuple[list[int], Tensor]] = field(default_factory=dict)  # by embedding: ids, and their rows

    @property
    def subtracting_init(self) -> str:
        init = str(self.config.get("init_lora_weights"))
        return init if init.startswith(SUBTRACTING_INITS) else ""


def read_adapter(checkpoint: Checkpoint) -> Adapter:
    """Empty for a checkpoint that is no adapter."""
    if (config := checkpoint.adapter_config) is None:
        return Adapter()
    adapter = Adapter(checkpoint.name, config)
    _check_kind(adapter)
    for key, tensor in _tensors(checkpoint).items():
        name = WRAPPERS.sub("", key)
        if found := LORA_KEY.fullmatch(name):
            module, part, bias = found.groups("")
            adapter.loras.setdefault(module, Lora(_alpha(config, module))).tensors[part + bias] = tensor
        elif name.endswith(".trainable_tokens_delta"):
            module, ids = name.rpartition(".")[0], config.get("trainable_token_indices") or []
            ids = next((ids[end] for end in ids if module.endswith(end)), []) if isinstance(ids, dict) else ids
            adapter.token_rows[module] = ids, tensor
        elif ".original_module." not in name:  # the untrained twin of a module that was trained whole
            adapter.replaced[name] = tensor
    if not adapter.loras:
        raise UserError("The adapter {name} holds no LoRA weights. Save it again.", name=adapter.name)
    return adapter


def _check_kind(adapter: Adapter) -> None:
    kind = str(adapter.config.get("peft_type", "LORA"))
    others = [key for key in UNSUPPORTED if adapter.config.get(key)] if kind.upper() == "LORA" else [kind]
    if adapter.config.get("init_lora_weights") in UNREPEATABLE_INITS:
        others.append(adapter.config["init_lora_weights"])
    if others:
        raise UserError(
            "The adapter {name} uses {feature}, which is not supported.[ Merge it into its base with peft, and name "
            "the result with {@model}.]",
            name=adapter.name,
            feature=others[0],
        )


def _tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    folder = checkpoint.fetch_files(lambda _: None)
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return read_tensors([folder / file for file in (*TRAINED_BESIDE, name) if (folder / file).is_file()])
    raise UserError("The adapter {name} has no {file}.", name=checkpoint.name, file=ADAPTER_WEIGHTS[0])


def _alpha(config: dict[str, Any], module: str) -> float:
    patterns = config.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matching, config.get("lora_alpha", 8))
