"""Why torch cannot use a card that is there, and what cures it."""

import functools
import os
import shlex
from dataclasses import replace
from importlib import metadata

from ..errors import UserError
from ..notes import Text, two_sentences
from . import builds
from .builds import Build
from .driver import Capability, Driver


class UnusableCardsError(UserError):
    """The text of this error has the values `problem` and `remedy`, which `doctor` shows apart."""


def _refusal(problem: Text, remedy: Text) -> UnusableCardsError:
    text = Text("{problem} {remedy}[ To use the CPU, give {@gpus:cpu}.]", problem=problem, remedy=remedy)
    return UnusableCardsError(text)


def cards_unseen(driver: Driver, gpus: list[int] | None, cuda: str | None, cause: str) -> UnusableCardsError:
    """There is a driver, and torch finds no card. `cuda` is what torch is built for, and `cause` what it said."""
    if driver.fault:
        problem = Text("The NVIDIA driver does not answer ({cause}).", cause=driver.fault)
        if "mismatch" in driver.fault:
            return _refusal(problem, Text("It was updated while the old one was running. Reboot: `sudo reboot`."))
        return _refusal(problem, Text("Reboot, and if nvidia-smi still fails, install the driver again."))
    if named := {gpu: capability for gpu, capability in driver.capabilities.items() if gpu in (gpus or [])}:
        driver = replace(driver, capabilities=named)
    build, name = builds.built_for(cuda), f"{driver.version} (CUDA {driver.cuda})" if driver.cuda else driver.version
    if not cuda:
        problem = Text(
            "There are cards, with NVIDIA driver {driver}, but this torch is built without CUDA.", driver=name
        )
    elif build and driver.branch < build.driver:
        problem = Text(
            "The NVIDIA driver is {driver}, and this torch is built for CUDA {cuda}, which needs driver {needed} "
            "or newer.",
            driver=name,
            cuda=cuda,
            needed=build.driver,
        )
    else:
        problem = Text(
            "There are cards, with NVIDIA driver {driver}, but this torch for CUDA {cuda} cannot open them ({cause}).",
            driver=name,
            cuda=cuda,
            cause=cause,
        )
    otherwise = Text(
        "Run `sudo nvidia-modprobe -u -c 0`, or reboot. With NVSwitch, start nvidia-fabricmanager. "
        "In a container, start it again with `docker run --gpus all`."
    )
    return _refusal(problem, _remedy(driver, build) or otherwise)


def no_kernels(
    gpu: int, name: str, capabilities: dict[int, Capability], driver: Driver | None, cuda: str | None
) -> UnusableCardsError:
    """A kernel failed on this card for want of code that suits it. `capabilities` are those of all the named cards."""
    problem = Text(
        "GPU {gpu} ({name}) has compute capability {capability}, and this torch for CUDA {cuda} has no kernels for it.",
        gpu=gpu,
        name=name,
        capability="{}.{}".format(*capabilities[gpu]),
        cuda=cuda,
    )
    build = builds.built_for(cuda)
    if driver and (version := driver.version):
        problem = two_sentences(problem, Text("The NVIDIA driver is {driver}.", driver=version))
    else:  # torch opened the card, so the driver is at least new enough for this build
        version = str(build.driver if build else 0)
    remedy = _remedy(Driver(version, dict(capabilities)), build)
    return _refusal(problem, remedy or say_install(builds.choose(Driver(version, {gpu: capabilities[gpu]}))))


def _remedy(driver: Driver, installed: Build | None) -> Text | None:
    """The fewest steps after which the most cards work, or None if the driver and the build suit them already."""
    best = max(
        builds.BUILDS.values(),
        key=lambda build: (len(build.supported(driver)), driver.branch >= build.driver, build == installed),
    )
    if not (supported := best.supported(driver)):
        return Text("No build of this torch supports a card of that generation.")
    steps = []
    if driver.branch < best.driver:
        steps.append(
            Text(
                "Update the driver to {needed} or newer (on Ubuntu, `sudo ubuntu-drivers install`), and reboot.",
                needed=best.driver,
            )
        )
    if best != installed:
        steps.append(say_install(best))
    if supported != set(driver.capabilities):
        gpus = ",".join(map(str, sorted(supported)))
        steps.append(Text("No one build of torch supports all these cards[, so give {@gpus:{gpus}}].", gpus=gpus))
    return functools.reduce(two_sentences, steps) if steps else None


def say_install(build: Build) -> Text:
    if os.environ.get("SHARDCHAT_IN_DOCKER"):
        command = f"docker build . -t shardchat --build-arg TORCH={build.name}"
    else:
        pins = [_pin(package) for package in ("torch", "torchvision")]
        command = f"{builds.pip_command()} {shlex.join(build.pip_arguments(pins))}"
    return Text("Install the {build} build of torch: `{command}`.", build=build.name, command=command)


def _pin(package: str) -> str:
    try:
        return f"{package}=={metadata.version(package).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return package
