"""Puts a model on the cards as its plan says, and joins the cards up."""

import copy
import functools
import gc
import json
import logging
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from torch import nn

from ...checkpoints import evidence, processor_files
from ...checkpoints.checkpoint import fetch_all
from ...checkpoints.files import ADAPTER_CONFIG, TRAINING_PREFIXES
from ...checkpoints.fingerprint import files_fingerprint
from ...checkpoints.hub import progress_bar
from ...conversation import Progress
from ...cpu.decoding import speed_up_linear_layers
from ...errors import UserError, gist
from ...families.base import Family
from ...families.draft_head import DraftHead
from ...families.pretrained import read_generation_config, say_lacking
from ...families.storage import Storage, storage_of
from ...hardware.allocator import release_cached_memory
from ...hardware.cards import Card, Place, label, relative_speeds
from ...notes import Note
from ...placement.plan import Plan
from ...settings import Settings
from ...thinking import Thinking
from ...utils.scratch import Scratch
from .. import attention, offloading
from ..transfer import CPU, Transfers, broken_route
from . import leftovers, packing, patches, quantizers
from .adapters import apply_adapter
from .draft_head import load_draft_head
from .replicas import replicate


@dataclass
class Tower:
    device: torch.device  # where its inputs go
    modules: dict[str, Any]
    speed: float = 1.0  # against the fastest card's


@dataclass
class Loaded:
    family: Family
    plan: Plan
    model: Any
    devices: dict[Place, torch.device]
    transfers: Transfers
    towers: list[Tower]
    draft_head: DraftHead | None = None

    def device_of(self, part: str) -> torch.device:
        return self.devices[self.plan.assignment[part]]


def devices_of(cards: list[Card]) -> dict[Place, torch.device]:
    """This process sees the named cards alone, in the order named."""
    gpus = [card.gpu for card in cards if card.gpu != "cpu"]
    return {**{gpu: torch.device("cuda", index) for index, gpu in enumerate(gpus)}, "cpu": CPU}


def cards_in_use(plan: Plan, devices: dict[Place, torch.device]) -> list[torch.device]:
    """Lists the cards in the order of the model's parts, and then those that hold only a copy of the tower."""
    places = [*plan.assignment.values(), *(share.card.gpu for share in plan.shares if share.vision_copy)]
    return list(dict.fromkeys(devices[place] for place in places if place != "cpu"))


def load(
    family: Family,
    plan: Plan,
    settings: Settings,
    devices: dict[Place, torch.device],
    report: Callable[[Progress], None],
) -> Loaded:
    family.check_loadable()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a kernel for every new length of the cache
    torch.backends.cudnn.allow_tf32 = False  # else a tower's patch convolution keeps only 10 bits of a float32
    used = cards_in_use(plan, devices)
    if settings.max_memory:
        for device in used:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, settings.max_memory / total), device)
    dtype = getattr(torch, plan.dtype)
    if plan.attention == "flash" and (fault := attention.flash_fault(used, dtype)):
        plan.attention = "sdpa"
        plan.notes.append(
            Note("Attention uses SDPA: flash-attn failed its trial call ({cause}).", "flash_failed", cause=fault)
        )
    transfers = _test_transfers(plan, settings, used, {device: label(place) for place, device in devices.items()})

    own: dict[str, Any] = {"attn_implementation": attention.NAMES[plan.attention]} if family.batched else {}
    model = load_weights(family, plan, settings, devices, report, **own)
    remove_hook_from_module(model, recurse=True)  # accelerate's hooks make the cards take turns
    patches.run_as_linear_layers(model)
    if plan.on_cpu:
        speed_up_linear_layers(model)
    loaded = Loaded(family, plan, model, devices, transfers, [])
    offloading.connect(model, plan, devices, transfers)
    with torch.no_grad():
        if family.windowed_tower:
            model.config.vision_config._attn_implementation = attention.NAMES[plan.attention] + attention.WINDOWED
        loaded.towers = _towers(loaded)
    if (head := plan.footprint.draft_head) and head.tied_to:
        loaded.draft_head = load_draft_head(family, plan, model, loaded.device_of(head.tied_to))
        del family.weights  # the files' pages would else count as this process's memory
    if len(set(plan.assignment.values())) > 1:
        for name in plan.assignment:
            if isinstance(piece := operator.attrgetter(name)(model), nn.Module):
                transfers.guard(piece, loaded.device_of(name))
    if used:
        gc.collect()  # layers that were replaced lie in reference cycles, and still hold their weights
        release_cached_memory()
    return loaded


def load_weights(
    family: Family,
    plan: Plan,
    settings: Settings,
    devices: dict[Place, torch.device],
    report: Callable[[Progress], None],
    as_stock: bool = False,
    **options: Any,
) -> Any:
    """The model, with each part where the plan puts it. `as_stock` leaves 8-bit layers to bitsandbytes' own product."""
    _quieten(report)
    planned = storage_of(family, plan.quantize, plan.kernels)
    backend = quantizers.prove(family, plan, planned.packing, cards_in_use(plan, devices) or [CPU])
    folders = fetch_all(family.checkpoint, family.language_model, report)
    plan.files = files_fingerprint(family.checkpoint, family.language_model)
    _open(family, folders, settings, report)
    report(Progress("load"))
    if not family.weights:  # they were looked for before the download
        del family.weights
    storage = storage_of(family, plan.quantize, plan.kernels)  # the files tell more than the config did
    offloaded = offloading.stacks_of(family, plan, storage)
    storage = replace(storage, formats=storage.formats | offloaded)
    options |= quantizers.options(family, plan, storage.packing | backend, storage.skipped)
    if modules := sorted({name.rpartition(".")[0].removeprefix(family.text_prefix) for name in storage.formats}):
        options["quantization_config"] = packing.leave_empty(modules, options.get("quantization_config"))
    options |= {
        "dtype": getattr(torch, plan.dtype),
        "device_map": {
            name: "cpu" if place == "cpu" else devices[place].index for name, place in plan.device_map.items()
        },
        "use_kernels": False,  # else they are downloaded from the hub
        "trust_remote_code": False,
        "key_mapping": dict.fromkeys(TRAINING_PREFIXES, ""),
    }
    try:
        model = family.load(folders, **_state_dict(family, plan, storage, folders[-1]) | options).eval()
        quantizers.settle(model, family, plan)
        if storage.formats:
            assert family.weights
            places = {
                name: devices[plan.assignment[part.name]] for part in plan.footprint.parts for name in part.tensors
            }
            offloading.make_room(model, family.weights.matrices, offloaded)
            packing.fill(model, family.weights.matrices, storage.formats, places, plan.quantize != "none", report)
        notes = leftovers.account_for(model, family, family.checkpoint.fetch_files(report))
        if not as_stock:
            packing.adopt_8_bit_layers(model)
        if family.checkpoint.adapter_config is not None:
            apply_adapter(model, family, options["dtype"])
            read_generation_config(model, family.checkpoint.fetch_files(report))
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a file is missing, cut off or of another model: each library says so in its own way
        raise UserError("{model} could not be loaded ({cause}).", model=family.name, cause=gist(error)) from error
    plan.notes += notes
    plan.thinking = Thinking.of(family.thinking_mode, family.generator(model).generation_config)
    vars(family).pop("weights", None)  # the files' pages would else count as this process's memory
    return model


def _open(family: Family, folders: list[Path], settings: Settings, report: Callable[[Progress], None]) -> None:
    """Opens the tokenizer and the processor: the checkpoint's own, or else its base's."""
    with Scratch() as scratch:
        if base := family.checkpoint.base:
            own = folders[-1] if family.language_model else family.checkpoint.fetch_files(report)
            folders = [*folders[:-1], processor_files.combine(own, base.fetch_files(report), Path(scratch, "combined"))]
        if settled := evidence.settled_files(folders[0]):
            folders = [processor_files.combine(folders[0], folders[0], Path(scratch, "settled")), *folders[1:]]
            for name, config in settled.items():
                (folders[0] / name).write_text(json.dumps(config))
        if not processor_files.has_tokenizer(folders[-1]):  # transformers would make up an empty one
            raise UserError(
                "{model} has no tokenizer.[ Name the model that it was trained from with {@base_model}.]",
                model=family.text_checkpoint.name,
            )
        try:
            family.open(folders, settings.trust_remote_code)
        except UserError:
            raise
        except Exception as error:  # a file is missing or cut off
            raise UserError(
                "The tokenizer or processor of {model} could not be loaded ({cause}).[ If training left them out, name"
                " the model that it began from with {@base_model}.]",
                model=family.name,
                cause=gist(error),
            ) from error


def _state_dict(family: Family, plan: Plan, storage: Storage, folder: Path) -> dict[str, Any]:
    """Gives the options that hand transformers the settled config, and the weights if it would misread the folder.

    It would need a library for quantized weights, and would apply an adapter that lies beside them without checking it.
    """
    is_read_by_a_library = storage.packing and plan.quantize == "none"
    config = copy.deepcopy(family.text if family.language_model else family.config)
    if is_read_by_a_library or not (storage.formats or family.text_checkpoint.stored_as):
        if family.weights and (not family.weights.is_as_saved or (folder / ADAPTER_CONFIG).exists()):
            return {"state_dict": dict(family.weights.stored), "config": config}
        return {"config": config}
    if not family.weights:
        raise FileNotFoundError("a file of its weights is missing")
    if lacking := sorted(storage.formats.keys() - family.weights.matrices.keys()):
        raise say_lacking(family.name, lacking)
    return {"state_dict": family.weights.state_dict(without=storage.formats), "config": config}


def _quieten(report: Callable[[Progress], None]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.set_tqdm_hook(lambda _, args, kwargs: progress_bar("load", report)(*args, **kwargs))
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # 8-bit warns of a cast in every call
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)  # one library's warnings to another
    warnings.filterwarnings("ignore", "The following device_map keys")  # a bare parameter, which it does place


def _test_transfers(
    plan: Plan, settings: Settings, used: list[torch.device], names: dict[torch.device, str]
) -> Transfers:
    """Tests the route with as much data as a chunk sends. The direct one goes first: the other can mask its fault."""
    transfers = Transfers(through_host=settings.transfer == "host")
    if len(used) < 2:
        return transfers
    size = plan.shape.chunk * plan.footprint.width * 2 // len(used)
    test = functools.partial(broken_route, transfers, used, size, names.__getitem__)
    if transfers.through_host:
        plan.notes.append(
            Note(
                "Data goes between the cards through host memory, as {@transfer:host} asks.", "host_transfer", "routine"
            )
        )
    elif not (route := test()):
        return transfers
    elif settings.transfer == "direct":
        plan.notes.append(
            Note(
                "Copies {route} arrive corrupted, so with {@transfer:direct} the answers will be wrong.",
                "corrupt_copies",
                route=route,
            )
        )
        return transfers
    else:
        transfers.through_host = True
        plan.notes.append(
            Note(
                "Copies {route} arrive corrupted, so data goes through host memory instead. "
                "The likely cause is IOMMU or PCIe ACS, which the BIOS can turn off.",
                "corrupt_copies",
                route=route,
            )
        )
    if route := test():
        raise UserError(
            "Copies {route} arrive corrupted even through host memory.[ Leave those cards out of {@gpus}.]", route=route
        )
    return transfers


def _towers(loaded: Loaded) -> list[Tower]:
    """The vision side, then its copies. Made before any hook is added, since a copy would inherit those."""
    modules = {name: operator.attrgetter(name)(loaded.model) for name in loaded.family.vision}
    if not modules:
        return []
    front = next(part.name for part in loaded.plan.footprint.parts if part.role == "vision")
    speeds = relative_speeds([share.card for share in loaded.plan.shares])
    towers = [Tower(loaded.device_of(front), modules, speeds[loaded.plan.assignment[front]])]
    for share in loaded.plan.shares:
        if share.vision_copy:
            device = loaded.devices[share.card.gpu]
            towers.append(Tower(device, replicate(modules, device, loaded.transfers), speeds[share.card.gpu]))
    return towers
