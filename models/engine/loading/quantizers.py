"""The libraries that quantize, bitsandbytes and gptqmodel: a trial before any load, and their options."""

import contextlib
import copy
import functools
import importlib
import io
import logging
import os
import sys
from importlib import util
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...checkpoints.checkpoint import KERNEL_PACKAGES
from ...checkpoints.formats import method_of
from ...errors import UserError, gist
from ...families.base import Family
from ...families.names import is_within
from ...notes import Note
from ...placement.plan import Plan
from ..transfer import activate

PORTABLE = {"gptq": "gptq_torch", "awq": "torch_awq"}  # gptqmodel's kernels in plain PyTorch
SKIP_LISTS = {"bitsandbytes": "llm_int8_skip_modules", "awq": "modules_to_not_convert"}
TRIAL_WIDTH = 256
AWQ_SLICES = 5  # the portable AWQ kernel takes 28 bytes for each weight that it unpacks, and the plan allows 6.5


def prove(family: Family, plan: Plan, packing: dict[str, Any], devices: list[torch.device]) -> dict[str, Any]:
    """Names a package that is missing, or was built for another torch. Gives what `packing` needs added to work."""
    checkpoint = family.text_checkpoint
    method = "bitsandbytes" if plan.quantize != "none" else checkpoint.stored_as if packing else ""
    if not method:
        return {}
    if missing := [package for package in KERNEL_PACKAGES[method] if util.find_spec(package) is None]:
        raise UserError(
            "{model} is quantized with {method}, which needs a package that is not installed. "
            "Run: pip install {packages}",
            model=checkpoint.name,
            method=method,
            packages=" ".join(missing),
        )
    try:
        bitsandbytes = import_bitsandbytes()  # gptqmodel imports it too
        if method == "bitsandbytes":
            for device in devices:
                activate(device)
                bitsandbytes.functional.int8_vectorwise_quant(torch.ones(8, 8, dtype=torch.float16, device=device))
            return {}
        return _working_kernel(packing, method, plan, devices)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an extension built for another torch fails in many ways
        raise UserError(
            "{model} needs {package}, which does not work with torch {version} ({cause}). Install a build for this "
            "torch[; `{@doctor}` says how].",
            model=checkpoint.name,
            package=KERNEL_PACKAGES[method][0],
            version=torch.__version__,
            cause=gist(error),
        ) from None


def options(family: Family, plan: Plan, packing: dict[str, Any], skipped: list[str]) -> dict[str, Any]:
    """Gives `from_pretrained` its options. A checkpoint may list its skipped layers by older names."""
    if not packing:
        return {}
    if packing.get("load_in_4bit"):
        packing = packing | {"bnb_4bit_compute_dtype": plan.dtype}
    if key := SKIP_LISTS.get(method_of(packing)):
        packing = packing | {key: [*skipped, *{name.removeprefix(family.text_prefix) for name in skipped} - {*skipped}]}
    if method_of(packing) == "gptq":  # transformers reads no `dynamic` rules, and only this list
        packed = [
            name.removeprefix(family.text_prefix) for name in family.names.linears if not is_within(name, skipped)
        ]
        packing = packing | {"modules_in_block_to_quantize": [packed]}
    if plan.quantize != "none":
        return {"quantization_config": transformers.BitsAndBytesConfig(**packing)}
    config = copy.deepcopy(family.text if family.language_model else family.config)
    config.quantization_config = packing
    return {"config": config}


@functools.cache
def import_bitsandbytes() -> Any:
    """Imports bitsandbytes without the kernel that it would fetch from the hub and run on some CPUs."""
    hub_kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        package = importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": hub_kernels} if hub_kernels else {})
    # Left to itself it keeps this table on the first card and copies it to the others, past our test of the route.
    package.functional.name2qmap["dynamic"] = package.functional.create_dynamic_map()
    return package


def _working_kernel(packing: dict[str, Any], method: str, plan: Plan, devices: list[torch.device]) -> dict[str, Any]:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling in the middle of a request would look like a hang
    os.environ.setdefault("GPTQ_TORCH_TRITON_DEQUANT", "0")  # the last resort must need no compiler
    with contextlib.redirect_stdout(io.StringIO()):  # it greets with a banner
        importlib.import_module("gptqmodel")
    logging.getLogger("logbar").setLevel(logging.ERROR)
    try:
        _trial(packing, plan, devices)
    except Exception as error:
        _trial(packing | (backend := {"backend": PORTABLE[method]}), plan, devices)
        plan.notes.append(
            Note(
                "gptqmodel's fast kernel failed its trial call ({cause}), so its slow one is used.",
                "slow_kernel",
                cause=gist(error),
            )
        )
        return backend
    return {}


@torch.no_grad()
def _trial(packing: dict[str, Any], plan: Plan, devices: list[torch.device]) -> None:
    """One small layer on each card, through the steps by which transformers will prepare the real ones."""
    sizes = {"hidden_size": TRIAL_WIDTH, "intermediate_size": TRIAL_WIDTH, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=8, **sizes)
    general = {key: value for key, value in packing.items() if "modules" not in key and "block_name" not in key}
    dtype, places = getattr(torch, plan.dtype), {str(device): str(device) for device in devices}
    for device in devices:
        activate(device)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(dict(general), pre_quantized=True)
        quantizer.validate_environment(device_map=places)
        quantizer.preprocess_model(model, dtype=dtype, device_map=places)
        for tensor in model.to_empty(device=device).state_dict().values():
            tensor.zero_()
        quantizer.postprocess_model(model.eval())
        model.model.layers[0].mlp.up_proj(torch.ones(1, 1, TRIAL_WIDTH, dtype=dtype, device=device)).cpu()


def settle(model: Any, family: Family, plan: Plan) -> None:
    """Sets right what the libraries leave wrong in a quantized model."""
    for module in model.modules():
        # This 4-bit kernel takes only some shapes, and fails on others.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = not (module.in_features % 64 or module.out_features % 32)
        if type(module).__name__ == "AwqTorchLinear" and module.bits == 4:
            module.forward = functools.partial(_awq_in_slices, module)
        if type(module).__name__ == "TorchLinear":  # GPTQ's portable kernel would keep its unpacked zero points
            module.register_forward_hook(lambda layer, *_: setattr(layer, "_zeros_cache", None))
    if plan.footprint.quantized_by:  # what is not packed keeps the checkpoint's precision, whatever was asked for
        kept = set(family.skeleton._keep_in_fp32_modules or ()) if plan.dtype == "float16" else set()
        for name, weight in model.named_parameters():
            if type(weight) is nn.Parameter and weight.is_floating_point() and not kept & set(name.split(".")):
                weight.data = weight.data.to(getattr(torch, plan.dtype))


def _awq_in_slices(layer: Any, inputs: Tensor) -> Tensor:
    """gptqmodel's own unpacking, for some of the outputs at a time. A word holds eight outputs' weights."""
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    words = -(-layer.qweight.shape[1] // AWQ_SLICES)
    slices = zip(
        layer.qweight.split(words, 1), layer.qzeros.split(words, 1), layer.scales.split(8 * words, 1), strict=True
    )
    outputs = [inputs @ dequantize_gemm(*one, layer.bits, layer.group_size).to(inputs.dtype) for one in slices]
    return torch.cat(outputs, -1) if layer.bias is None else torch.cat(outputs, -1).add_(layer.bias)
