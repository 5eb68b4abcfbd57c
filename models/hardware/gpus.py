"""Which cards `--gpus` means, and what is free on them, learned without a CUDA context in this process."""

import logging
import os
import platform
import sys
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from ..conversation import Progress
from ..errors import CardMaskError, InconclusiveError, UserError
from ..notes import Text
from ..process import DiedError, FailedError, Helper, HungError, report_to_parent
from ..settings import Settings
from .cards import Card, imagined

SURVEY, CHECKUP, SURVEY_SECONDS = "models.hardware.survey", "models.engine.checkup", 180
TRIAL_SECONDS = 600  # between two reports of progress
KILL_SIGNAL = 9
LAUNCH_QUEUES = "CUDA_SCALE_LAUNCH_QUEUES"
JETSON_FILES = ("/etc/nv_tegra_release", "/dev/nvmap")  # a container has only the second
log = logging.getLogger("shardchat")


def host_card() -> Card:
    """The host as the one device that runs the model."""
    import torch  # late, since the web process imports this module

    memory, features = psutil.virtual_memory(), torch.cpu.get_capabilities()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return Card("cpu", memory.available, memory.total, native_bfloat16=native)


def environment(gpus: list[int]) -> dict[str, str]:
    """Makes a new process see exactly these cards, in this order."""
    ids = mig_ids()
    return _showing(ids[gpu] if ids else gpu for gpu in gpus)


def _showing(devices: Iterable[int | str]) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, devices))}


def launch_queue_environment(gpus: list[int] | None) -> dict[str, str]:
    """Deepens the cards' launch queues, since the host waits at a full one while the other cards run dry.

    `gpus` is None for all of the machine's cards, which are not counted yet. Jetsons hang with deeper queues.
    """
    is_jetson = "tegra" in platform.release().lower() or any(map(os.path.exists, JETSON_FILES))
    if LAUNCH_QUEUES in os.environ or is_jetson or (gpus is not None and len(gpus) < 2):
        return {}
    return {LAUNCH_QUEUES: "4x"}


def worker_environment(gpus: list[int] | None) -> dict[str, str]:
    """The variables of a process that runs a model on these cards."""
    return environment_for(gpus) | allocator_environment() | launch_queue_environment(gpus)


def allocator_environment() -> dict[str, str]:
    """Expandable segments keep caches of all sizes from fragmenting memory. They fail on Windows and WSL2."""
    is_configured = any(name.startswith("PYTORCH_") and name.endswith("ALLOC_CONF") for name in os.environ)
    is_wsl = "microsoft" in platform.release().lower() or "WSL_DISTRO_NAME" in os.environ or os.path.exists("/dev/dxg")
    if is_configured or is_wsl or sys.platform == "win32":
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}


def inquire(
    module: str, function: str, *arguments: Any, env: dict[str, str], report: Callable[[Progress], None] | None = None
) -> Any:
    """Has a short-lived helper call one function. With `report`, the function gets one more argument to report to."""
    helper = Helper(module, env)
    try:
        if report:
            options = {"timeout": TRIAL_SECONDS, "on_report": report}
            return helper.call(function, *arguments, report_to_parent, waits_while_computing=True, **options)
        return helper.call(function, *arguments, timeout=SURVEY_SECONDS, waits_while_computing=True)
    except FailedError as error:
        log.exception("%s failed", function)
        raise UserError("The test of the cards failed ({cause}).", cause=error.cause) from None
    except (DiedError, HungError) as error:
        raise _unanswered(helper, isinstance(error, HungError), bool(report)) from None
    finally:
        helper.close(timeout=5)


def _unanswered(helper: Helper, is_late: bool, is_a_trial: bool) -> UserError:
    helper.close(timeout=0 if is_late else 5)
    is_killed = helper.process.returncode == -KILL_SIGNAL  # as the system does when host memory runs out
    kind = InconclusiveError if is_late or is_killed else UserError
    if is_a_trial:
        return kind(Text("The process crashed, hung, or ran out of host memory."))
    return kind(Text("The GPUs did not answer. Check them with nvidia-smi[, or use {@gpus:cpu}]."))


def _unmasked() -> dict[str, str]:
    return _showing(range(64))  # CUDA stops at the first number that is no card


def installed() -> list[int]:
    return list(range(inquire(SURVEY, "count", env=_unmasked())))


def _mask_entries() -> list[str]:
    return [word for word in os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",") if word]


def mig_ids() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES, if any is a MIG instance. Those have no number, so their place serves."""
    words = _mask_entries()
    return words if any(word.startswith("MIG-") for word in words) else []


def allowed() -> list[int] | None:
    """The cards that CUDA_VISIBLE_DEVICES names, or None where it is not set."""
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    words = _mask_entries()
    if not words or words[0] in ("-1", "NoDevFiles"):
        return []
    if all(word.isdecimal() for word in words):
        return list(dict.fromkeys(map(int, words)))
    if mig_ids():
        return list(range(len(words)))
    uuids = inquire(SURVEY, "uuids", env=_unmasked())
    gpus = [gpu for word in words for gpu, uuid in enumerate(uuids) if uuid.startswith(word)]
    if len(gpus) != len(words):
        raise CardMaskError(
            "CUDA_VISIBLE_DEVICES={mask} does not name whole cards. Use the numbers of nvidia-smi.", mask=mask
        )
    return gpus


def select(choice: str) -> list[int] | None:
    """The cards to use: none for the CPU, or None for however many the machine has."""
    if choice == "cpu":
        return []
    visible = allowed()
    if choice == "all":
        return visible
    named = [int(word) for word in choice.split(",")]
    for gpu in named:
        if visible is not None and gpu not in visible:
            mask = os.environ["CUDA_VISIBLE_DEVICES"]
            raise CardMaskError(
                "GPU {gpu} is hidden by CUDA_VISIBLE_DEVICES={mask}. Unset it, or name only those cards.",
                gpu=gpu,
                mask=mask,
            )
    return named


def environment_for(gpus: list[int] | None) -> dict[str, str]:
    return _unmasked() if gpus is None else environment(gpus)


def survey(settings: Settings) -> list[Card]:
    """The named cards as they are now, or the host where there are none."""
    gpus = select(settings.gpus)
    if gpus == []:
        return [host_card()]
    if settings.backend == "vllm":  # which does not test its copies itself
        return inquire(CHECKUP, "hardware", gpus, env=environment_for(gpus))["cards"] or [host_card()]
    return inquire(SURVEY, "open_cards", gpus, env=environment_for(gpus))


def cards_to_plan_for(settings: Settings, imaginary: str | None) -> list[Card]:
    """Those that --gpus names, among the machine's own or among those of --cards."""
    if settings.is_remote:
        raise UserError("Another server places its own model, so there is nothing to plan.[ Leave out {@backend}.]")
    if not imaginary:
        return survey(settings)
    cards = imagined(imaginary)
    named = range(len(cards)) if settings.gpus in ("all", "cpu") else [*map(int, settings.gpus.split(","))]
    if max(named) >= len(cards):
        raise UserError("There is no GPU {gpu} among the {count} of {@cards}.", gpu=max(named), count=len(cards))
    return [cards[gpu] for gpu in named]
