"""A decode step's attention for all its rows in two launches, which a CUDA graph can hold.

The kernels find each row's cache and its length in tables on the card, which the host fills before each step. The keys
are cut into spans of like length, so that one long row keeps the whole card busy, as many short ones do.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _triton

from .kv_cache import Layout, Row
from .transfer import CPU

SPANS = 64  # the most of one row. A batch has at most so many, and one more for each row
SHORTEST_SPAN = 64
KEY_BLOCK_BYTES = 16384  # of keys read at once, so that a few blocks fit in any card's shared memory


def is_available(layout: Layout) -> bool:
    """Triton supports Ampere and newer cards, and PyTorch comes with it only on Linux."""
    cards = set(layout.devices.values())
    return bool(cards) and _triton.has_triton() and all(torch.cuda.get_device_capability(c)[0] >= 8 for c in cards)


def cut_into_spans(ranges: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """For each row's range of keys, the start and the end of each of its spans."""
    length = SHORTEST_SPAN * -(-sum(end - start for start, end in ranges) // (SPANS * SHORTEST_SPAN))
    return [[(first, min(first + length, end)) for first in range(start, end, length)] for start, end in ranges]


class BatchedAttention:
    def __init__(self, layout: Layout, max_batch: int) -> None:
        from . import triton_attention

        self.kernels: Any = triton_attention
        self.columns = {layer: 2 + 2 * place for place, layer in enumerate(layout.devices)}
        self.shapes = (SPANS + max_batch, 4), (max_batch, 2 + 2 * len(layout.devices))
        self.sizes = [lines * columns for lines, columns in self.shapes]
        self.tables = {
            device: torch.zeros(sum(self.sizes), dtype=torch.long, device=device)
            for device in set(layout.devices.values())
        }

    def prepare(self, batch: list[Row]) -> None:
        """Fills the tables for one step.

        A line of `spans` holds a row's number, a start, an end, and whether that is the row's last span. A line of
        `rows` holds a row's first span, their count, and the addresses of its keys and values, layer by layer.
        """
        spans, rows = (np.zeros(shape, np.int64) for shape in self.shapes)
        lines: list[tuple[int, int, int, bool]] = []
        cuts = cut_into_spans([(row.start, row.index + 1) for row in batch])
        for number, (row, own) in enumerate(zip(batch, cuts, strict=True)):
            assert row.index < row.cache.capacity  # the kernel would write beyond the cache
            rows[number] = [len(lines), len(own), *map(Tensor.data_ptr, row.cache.buffers.values())]
            lines += [(number, start, end, end > row.index) for start, end in own]
        spans[: len(lines)] = lines
        both = torch.from_numpy(np.concatenate([spans, rows], axis=None))
        for device, table in self.tables.items():
            table.copy_(both if device == CPU else both.pin_memory(), non_blocking=True)

    def attention(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[rows, heads, 1, size] in, and [rows, 1, heads, size] out."""
        (count, heads, _, size), kv_heads = query.shape, key.shape[1]
        spans, rows = self.tables[query.device].split(self.sizes)
        partial = query.new_empty(SPANS + count, heads, size, dtype=torch.float32)
        log_sums, output = partial.new_empty(SPANS + count, heads), query.new_empty(count, 1, heads, size)
        shared = {"COLUMNS": self.shapes[1][1], "SIZE": size, "SIZE_BLOCK": _block(size)}
        self.kernels.attend_to_spans[SPANS + count, kv_heads](
            *(tensor.contiguous() for tensor in (query, key, value)),
            *(spans, rows, partial, log_sums, self.columns[module.layer_idx], size**-0.5 if scale is None else scale),
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            GROUP_BLOCK=_block(heads // kv_heads),
            KEY_BLOCK=_block(min(SHORTEST_SPAN, KEY_BLOCK_BYTES // (_block(size) * query.element_size()))),
            **shared,
        )
        self.kernels.join_spans[count, heads](partial, log_sums, rows, output, HEADS=heads, SPAN_BLOCK=SPANS, **shared)
        return output


def _block(size: int) -> int:
    """The next power of two, and at least the 16 that a matrix product needs."""
    return max(16, 1 << (size - 1).bit_length())
