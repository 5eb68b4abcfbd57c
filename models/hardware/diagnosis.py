"""What `doctor` finds: the machine's cards, copies and packages, and each problem with its remedy."""

import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib import metadata, util
from typing import Any

from .. import __version__
from ..errors import InconclusiveError, UserError
from ..settings import Settings
from ..utils.units import format_size
from . import builds, driver, gpus, toolchain
from .cards import Card
from .remedies import UnusableCardsError, say_install

VERSIONS = ("torch", "triton", "transformers", "accelerate", "gradio", "qwen-vl-utils", "pillow")
EXTENSIONS = {  # module: (package, what needs it if it is optional)
    "torchvision": ("torchvision", ""),
    "av": ("av", ""),
    "pillow_heif": ("pillow-heif", ""),
    "bitsandbytes": ("bitsandbytes", ""),
    "decord": ("decord", "--video-reader decord"),
    "flash_attn": ("flash-attn", "flash attention"),
    "gptqmodel": ("gptqmodel", "GPTQ and AWQ checkpoints"),
}
UNTESTED = "its test ran out of time or memory"


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def examine(settings: Settings) -> dict[str, Any]:
    try:
        named = gpus.select(settings.gpus)
        env = gpus.environment_for(named)
        found = gpus.inquire(gpus.CHECKUP, "hardware", named, env=env)
        problems = _hardware_problems(found, settings)
    except UnusableCardsError as error:
        env = gpus.environment([])  # on those cards, sound extensions would fail too
        found = {"cards": [], "copies": [], "cuda": builds.installed_torch()[1]}
        problems = [(str(error.text.values["problem"]), str(error.text.values["remedy"]))]
    with ThreadPoolExecutor(2) as pool:
        graph_faults = pool.submit(_graph_faults, len(found["cards"]), env)
        hindrances = pool.submit(_kernel_hindrances, [card.gpu for card in found["cards"]], env)
        extensions = list(pool.map(lambda module: _extension(module, env), EXTENSIONS))
    graphs = [
        {"gpu": card.gpu, "ok": not fault, "detail": fault}
        for card, fault in zip(found["cards"], graph_faults.result(), strict=True)
    ]
    if settings.graphs == "auto" and (failed := [one for one in graphs if one["detail"] not in ("", UNTESTED)]):
        problem = f"CUDA graphs do not work on GPU {failed[0]['gpu']}: {failed[0]['detail']}."
        problems.append((problem, "ShardChat decodes without them, more slowly. --graphs off spares it the attempt."))
    kernels = [
        {"gpu": card.gpu, "ok": not one, "detail": one.cause if one else "", "remedy": one.remedy if one else ""}
        for card, one in zip(found["cards"], hindrances.result(), strict=True)
    ]
    for one in dict.fromkeys(hindrances.result()) if settings.kernels == "auto" else ():
        if one and one.is_a_problem:
            problems.append((f"The Triton kernels cannot run, so decoding is slower: {one.cause}.", one.remedy))
    for extension in extensions:
        name = extension["name"]
        if extension["status"] == "broken":
            problem = f"{name} does not work with torch {version('torch')}: {extension['detail']}."
            problems.append((problem, _reinstall(name, found["cuda"])))
        elif extension["status"] == "missing":
            problems.append((f"{name} is not installed.", "Run: pip install -r requirements.txt"))
    tests = {"CUDA graphs": graphs, "the Triton kernels": kernels} | {one["name"]: [one] for one in extensions}
    if untested := [name for name, results in tests.items() if any(one["detail"] == UNTESTED for one in results)]:
        problem = f"There was too little time or memory to test these, which may be sound: {', '.join(untested)}."
        problems.append((problem, "Run doctor again when the machine is less busy."))
    versions = {"shardchat": __version__, "python": platform.python_version(), "cuda": found["cuda"]}
    versions["driver"] = nvidia.version if (nvidia := driver.find()) else None
    return {
        "ok": not problems,
        "cards": [asdict(card) for card in found["cards"]],
        "copies": found["copies"],
        "graphs": graphs,
        "kernels": kernels,
        "versions": versions | {package: version(package) for package in VERSIONS},
        "extensions": extensions,
        "problems": [{"problem": problem, "remedy": remedy} for problem, remedy in problems],
    }


def _graph_faults(cards: int, env: dict[str, str]) -> list[str]:
    try:
        return list(gpus.inquire(gpus.CHECKUP, "graphs", env=env | gpus.allocator_environment())) if cards else []
    except InconclusiveError:
        return [UNTESTED] * cards
    except UserError:
        return ["the capture crashed its process"] * cards


def _kernel_hindrances(named: list[int], env: dict[str, str]) -> list[toolchain.Hindrance | None]:
    try:
        return list(gpus.inquire(gpus.CHECKUP, "kernels", named, env=env)) if named else []
    except InconclusiveError:
        return [toolchain.Hindrance(UNTESTED, "", is_a_problem=False)] * len(named)
    except UserError:
        return [toolchain.failed_trial("their trial crashed its process")] * len(named)


def _reinstall(package: str, cuda: str | None) -> str:
    if package == "flash-attn":
        command = builds.flash_attn_command(builds.pip_command())
        return f"With the environment activated and CUDA {cuda}'s nvcc, compile it as C++20: {command}"
    if package == "torchvision" and (build := builds.built_for(cuda)):  # the two must come from the same index
        return say_install(build)
    options = "--no-build-isolation --no-cache-dir " if package == "gptqmodel" else ""
    return f"Get a build for this torch: pip install --force-reinstall --no-deps {options}{package}"


def _extension(module: str, env: dict[str, str]) -> dict[str, Any]:
    package, needed_for = EXTENSIONS[module]
    if util.find_spec(module) is None:
        status, detail = ("absent", f"only needed for {needed_for}") if needed_for else ("missing", "")
    else:
        try:
            detail = gpus.inquire(gpus.CHECKUP, "extension", module, env=env)
            status = "broken" if detail else "ok"
        except InconclusiveError:
            status, detail = "untested", UNTESTED
        except UserError:
            status, detail = "broken", "it crashed the process that loaded it"
    return {"name": package, "version": version(package), "status": status, "detail": detail}


def _hardware_problems(found: dict[str, Any], settings: Settings) -> list[tuple[str, str]]:
    cards: list[Card] = found["cards"]
    problems = []
    if not cards and settings.gpus != "cpu":
        remedy = (
            "Install a CUDA build of torch."
            if not found["cuda"]
            else f"Check that nvidia-smi works, and that its driver supports CUDA {found['cuda']}."
        )
        problems.append(("PyTorch finds no NVIDIA card.", f"{remedy} To use the CPU, give --gpus cpu."))
    for card in cards:
        if card.free < max(card.total // 10, settings.reserve):
            problem = f"GPU {card.gpu} has only {format_size(card.free)} of {format_size(card.total)} free."
            problems.append((problem, "nvidia-smi shows who holds it. Free it, or leave it out of --gpus."))

    def pairs(route: str) -> str:
        return ", ".join(f"GPU {copy['from']} -> {copy['to']}" for copy in found["copies"] if not copy[route])

    if broken := pairs("direct") or ("" if found["chain"] else "along a chain of cards"):
        problems.append(
            (
                f"Direct copies arrive corrupted: {broken}. The likely cause is IOMMU or PCIe ACS.",
                "ShardChat goes through host memory by itself. To cure it, turn IOMMU and ACS off in the BIOS.",
            )
        )
    if broken := pairs("through_host"):
        problems.append(
            (f"Copies through host memory fail too: {broken}.", "Reseat those cards, or leave them out of --gpus.")
        )
    return problems
