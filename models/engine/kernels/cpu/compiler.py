"""Compiles a kernel for this processor at its first use, and keeps the machine code in the user's cache folder."""

import contextlib
import functools
import hashlib
import os
import platform
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs
from llvmlite import binding, ir

from ....notes import Text
from .. import KernelError
from . import language

Kernel = Callable[..., None]
DIGEST_BYTES = 32
_lock = threading.Lock()
_engines: list[Any] = []  # which own the code


@functools.cache
def _features() -> Any:
    return binding.get_host_cpu_features()


def lanes() -> int:
    """How many float32 numbers a kernel takes at once."""
    return 16 if _features().get("avx512bw") else 8


def _machine() -> Any:
    is_recent = all(_features().get(name) for name in ("avx2", "fma", "f16c"))
    if not is_recent and platform.machine() not in ("aarch64", "arm64"):
        raise KernelError(Text("the processor lacks AVX2"))
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(binding.get_host_cpu_name(), _features().flatten(), opt=2, jit=True)


@functools.cache
def _version() -> bytes:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    host = (
        f"{llvmlite.__version__} {binding.get_process_triple()} {binding.get_host_cpu_name()} {_features().flatten()}"
    )
    return hashlib.sha256(b"".join([*sources, host.encode()])).digest()


@functools.cache
def compiled(kernel: Kernel, *constants: Hashable) -> int:
    """Gives the address of a kernel's code. It is called with the address of its arguments, a part, parts and rows."""
    with _lock:
        name = hashlib.sha256(_version() + f"{kernel.__module__} {kernel.__name__} {constants}".encode()).hexdigest()
        path = platformdirs.user_cache_path("shardchat") / "kernels" / name
        if not (code := _read(path)):
            code = _compile(kernel, constants)
            _write(path, code)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address("kernel"))


def _compile(kernel: Kernel, constants: tuple[Hashable, ...]) -> bytes:
    module, machine = ir.Module(), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    with language.function(module, "kernel", 4) as arguments:
        kernel(*arguments, *constants)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


def _read(path: Path) -> bytes:
    """Gives nothing for a file that is missing or damaged."""
    try:
        saved = path.read_bytes()
    except OSError:
        return b""
    digest, code = saved[:DIGEST_BYTES], saved[DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else b""


def _write(path: Path, code: bytes) -> None:
    """Caches compiled code. Where nothing can be written, each start compiles again."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(hashlib.sha256(code).digest() + code)
        unfinished.replace(path)
