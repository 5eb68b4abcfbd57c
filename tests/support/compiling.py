"""Compiles the kernels for a card that is not here, with the arguments that their own launchers pass."""

import contextlib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


@dataclass
class Compiled:
    name: str
    constants: dict
    registers: int
    spilled: int  # bytes of the stack, which is where registers spill to
    shared: int
    ptx: str
    threads: int  # of one program
    cubin: bytes

    def disassemble(self):
        return _dump(self.cubin, "-sass")


@contextlib.contextmanager
def compiling_for(capability):
    """Within it, a launch compiles its kernel and runs nothing. Gives the list of what has been compiled."""
    target, run, seen, compiled = GPUTarget("cuda", 10 * capability[0] + capability[1], 32), JITFunction.run, set(), []
    driver = SimpleNamespace(
        get_current_device=lambda: target.arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )

    def compile_only(kernel, *args, warmup, **kwargs):
        if (binary := run(kernel, *args, warmup=True, **kwargs)).hash not in seen:
            seen.add(binary.hash)
            compiled.append(_inspect(kernel.__name__, binary.src.constants, binary))

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("torch.cuda.get_device_capability", lambda _: capability),
    ):
        yield compiled


def _inspect(name, constants, binary):
    cubin, metadata = binary.asm["cubin"], binary.metadata
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", _dump(cubin, "-res-usage")).groups())
    return Compiled(
        name, constants, registers, stack, metadata.shared, binary.asm["ptx"], 32 * metadata.num_warps, cubin
    )


def _dump(cubin, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True, stderr=subprocess.PIPE
        )
