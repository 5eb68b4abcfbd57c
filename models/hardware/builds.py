"""PyTorch's CUDA builds: which one suits a machine, and how it and flash-attn are installed.

The installer uses this before any package is there.
"""

import importlib.util
import os
import runpy
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .driver import Capability, Driver

FLASH_ATTN = "2.8.3.post2"


@dataclass(frozen=True)
class Build:
    name: str
    driver: int  # the oldest branch that runs it
    oldest: Capability
    newest: Capability

    def has_kernels(self, capability: Capability | None) -> bool:
        return capability is None or self.oldest <= tuple(capability) <= self.newest

    def supported(self, driver: Driver) -> set[int]:
        """The cards that it has kernels for."""
        return {gpu for gpu, capability in driver.capabilities.items() if self.has_kernels(capability)}

    def usable(self, driver: Driver) -> set[int]:
        """The cards that it can use without a newer driver."""
        return self.supported(driver) if driver.branch >= self.driver else set()

    def pip_arguments(self, pins: Iterable[str]) -> list[str]:
        """NVIDIA's libraries for CUDA 12 and 13 overwrite each other's files, so they are reinstalled too."""
        on_pypi = self == DEFAULT and sys.platform == "linux"
        index = [] if on_pypi else ["--index-url", f"https://download.pytorch.org/whl/{self.name}"]
        return ["install", "--force-reinstall", *pins, *index]


# By CUDA's major version. The cards are those of torch.cuda.PYTORCH_RELEASES_CODE_CC.
BUILDS = {"13": Build("cu130", 580, (7, 5), (12, 9)), "12": Build("cu126", 525, (5, 0), (9, 9))}
DEFAULT = BUILDS["13"]


def built_for(cuda: str | None) -> Build | None:
    """The build that a `torch.version.cuda` stands for."""
    return BUILDS.get((cuda or "").partition(".")[0])


def choose(driver: Driver) -> Build:
    """The build that can use the most cards now, or failing that, once the driver is updated."""
    return max(BUILDS.values(), key=lambda build: (len(build.usable(driver)), len(build.supported(driver))))


def installed_torch() -> tuple[str, str | None]:
    """Gives torch's release, or "" without one, and its CUDA version. Importing torch would take seconds."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return "", None
    values = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return values["__version__"].partition("+")[0], values["cuda"]


def pip_command() -> str:
    """This environment's pip, without the user's name: the command is shown in the page and pasted into reports."""
    python = Path(sys.executable)
    for folder, prefix in ((Path.cwd(), ""), (Path(os.path.expanduser("~")), "~/")):
        if folder != folder.parent and python.is_relative_to(folder):
            return f"{prefix}{shlex.quote(str(python.relative_to(folder)))} -m pip"
    return f"{shlex.quote(str(python))} -m pip"


def flash_attn_command(pip: str) -> str:
    """flash-attn's setup.py demands C++17, which torch's headers refuse, and no variable changes that."""
    steps = [
        f"{pip} install einops ninja wheel",
        "src=$(mktemp -d)",
        f'{pip} download --no-deps --no-build-isolation --no-binary flash-attn -d "$src" flash-attn=={FLASH_ATTN}',
        'tar -xf "$src"/*.tar.gz -C "$src" --strip-components=1',
        "sed -i 's/c++17/c++20/' \"$src/setup.py\"",
        f'FLASH_ATTENTION_FORCE_BUILD=TRUE {pip} install --force-reinstall --no-deps --no-build-isolation "$src"',
        'rm -r "$src"',
    ]
    return " && ".join(steps)
