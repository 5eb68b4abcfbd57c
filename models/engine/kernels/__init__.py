"""The kernels of a decode step and of a prompt, which a loaded model gets once they have passed a test.

`fused.py` has a layer's steps and `trials.py` the tests, for the cards and for the CPU, whose kernels are in `cpu/`.
The files with the cards' kernels import Triton, so the engine imports them only where the plan has kernels. Triton
takes arguments in capitals as compile-time constants, and needs the sides of a block to be powers of two. No kernel
adds atomically, so each gives the same bits every time.
"""

import contextlib
import logging
from collections.abc import Iterator

import torch

from ...errors import gist
from ...notes import Text
from .. import memory

log = logging.getLogger(__name__)


class KernelError(Exception):
    """The kernels cannot serve on this machine. Its one argument says why."""


@contextlib.contextmanager
def on_trial() -> Iterator[None]:
    """A kernel is compiled at its first call, which fails in many ways. Each becomes a `KernelError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, KernelError | torch.OutOfMemoryError) or memory.is_fault(error):
            raise
        log.debug("A kernel failed", exc_info=True)
        raise KernelError(Text("one of them failed its trial call ({cause})", cause=gist(error))) from None
