"""What NVIDIA's driver reports, whatever torch makes of it. The installer uses this before any package is there."""

import contextlib
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

Capability = tuple[int, int]
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVML_VERSION_MISMATCH = 18


@dataclass(frozen=True)
class Driver:
    version: str = ""
    capabilities: dict[int, Capability | None] = field(default_factory=dict)  # by GPU; None where it does not say
    cuda: str = ""  # the newest that it runs, if it says
    fault: str = ""  # why it does not answer

    @property
    def branch(self) -> int:
        return int(self.version.partition(".")[0] or 0)


def find() -> Driver | None:
    """Finds the NVIDIA driver. It gives None where there is none, or one without a card."""
    driver = _ask_nvml() or _ask_nvidia_smi()
    return driver if driver and (driver.capabilities or driver.fault) else None


def _ask_nvml() -> Driver | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        capabilities = {gpu: pynvml.nvmlDeviceGetCudaComputeCapability(one) for gpu, one in enumerate(handles)}
        version, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        is_mismatch = getattr(error, "value", None) == NVML_VERSION_MISMATCH
        return _failed("Driver/library version mismatch" if is_mismatch else str(error))
    version = version.decode() if isinstance(version, bytes) else version  # as older bindings give it
    return Driver(version, capabilities, f"{cuda // 1000}.{cuda % 1000 // 10}")


def _ask_nvidia_smi() -> Driver | None:
    for fields in ("driver_version,compute_cap", "driver_version"):  # the oldest drivers lack compute_cap
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        try:
            said = subprocess.run(command, capture_output=True, text=True, timeout=60)
        except (OSError, subprocess.TimeoutExpired):
            return None
        if rows := re.findall(r"^(\d+\.[\d.]+)(?:, *(\d+)\.(\d+))?", said.stdout, re.MULTILINE):
            capabilities = [(int(major), int(minor)) if major else None for _, major, minor in rows]
            return Driver(rows[0][0], dict(enumerate(capabilities)))
    return _failed((said.stdout + said.stderr).strip().partition("\n")[0])


def _failed(cause: str) -> Driver | None:
    """Cloud images have the driver's programs without any card, which is no fault."""
    is_installed = "library not found" not in cause.lower()
    return Driver(fault=cause.rstrip(".")) if "mismatch" in cause or (is_installed and _has_pci_card()) else None


def _has_pci_card() -> bool:
    """Whether there is a display controller (class 03) of NVIDIA's (vendor 10de)."""
    with contextlib.suppress(OSError):
        for device in PCI_DEVICES.iterdir():
            if (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text()[:4] == "0x03":
                return True
    return False
