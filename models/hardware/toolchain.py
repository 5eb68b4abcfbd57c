"""What the engine's Triton kernels need of a machine, as far as that can be told without running one."""

import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from ..notes import Text
from .cards import Place, label


@dataclass(frozen=True)
class Hindrance:
    cause: str
    remedy: str
    is_a_problem: bool = True  # or else the machine is as it should be, and merely cannot have the kernels


def failed_trial(cause: str) -> Hindrance:
    remedy = (
        "Triton needs a working C compiler, the driver's libcuda.so.1, and a cache that it can write to: "
        "~/.triton, or TRITON_CACHE_DIR. If those are in order, remove that cache, and send us `doctor --report`."
    )
    return Hindrance(cause, remedy)


def hindrance(gpu: Place, major: int) -> Hindrance | None:
    """`major` is that of the card's compute capability. Triton builds a small C extension when it first runs."""
    from torch.utils import _triton  # `doctor` imports this file, and no torch

    if major < 8:
        cause = Text("{card} is older than Ampere", card=label(gpu))
        return Hindrance(cause, "Leave that card out of --gpus, if the others can hold the model.", False)
    if not _triton.has_triton():
        remedy = "Triton comes with torch's CUDA builds for Linux. Install one: `make torch` does."
        return Hindrance(Text("Triton is not available"), remedy, False)
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        remedy = "Install gcc (on Debian and Ubuntu, `sudo apt install gcc`), or name a compiler in the variable CC."
        return Hindrance(Text("Triton finds no C compiler"), remedy)
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        remedy = f"Install Python's headers (on Debian and Ubuntu, `sudo apt install {package}`)."
        return Hindrance(Text("Triton needs Python's headers, and Python.h is missing"), remedy)
    return None
