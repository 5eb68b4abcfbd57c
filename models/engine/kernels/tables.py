"""Tables on each card that tell the kernels of a decode step where each row's cache lies.

The host fills them before each step. The kernels' own arguments never change, so a CUDA graph can hold them.
"""

import numpy as np
import torch
from torch import Tensor

from ...placement.footprint import SPANS
from ..attention import is_verifying
from ..kv_cache import Layout, Row

SHORTEST_SPAN = 64
SPAN_COLUMNS = 3  # a line of `spans` holds a row's number, and the start and the end of some of its keys
# A line of `rows` holds these, and then two addresses for each layer: of its keys and values, or of its two states.
FIRST_SPAN, SPAN_COUNT, NEW_TOKEN, ADDRESSES = range(4)


def cut_into_spans(ranges: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Cuts each row's range of keys into spans, and gives the start and the end of each.

    The spans are of like length, so that one long row keeps the whole card busy, as many short ones do.
    """
    length = SHORTEST_SPAN * -(-sum(end - start for start, end in ranges) // (SPANS * SHORTEST_SPAN))
    return [[(first, min(first + length, end)) for first in range(start, end, length)] for start, end in ranges]


class CacheTables:
    """A row that only pads the batch has a line of zeros, and the kernels touch no cache for it."""

    def __init__(self, layout: Layout, max_batch: int) -> None:
        layers = layout.devices | layout.recurrent
        self.columns = {layer: ADDRESSES + 2 * place for place, layer in enumerate(layers)}
        self.width = ADDRESSES + 2 * len(layers)
        self.shapes = (max_batch, self.width), (SPANS + max_batch, SPAN_COLUMNS)
        self.sizes = [lines * columns for lines, columns in self.shapes]
        self.tables = {
            device: torch.zeros(sum(self.sizes), dtype=torch.long, device=device) for device in set(layers.values())
        }

    def fill(self, batch: list[Row]) -> None:
        rows, spans = (np.zeros(shape, np.int64) for shape in self.shapes)
        lines: list[tuple[int, int, int]] = []
        is_shared = is_verifying()  # all the rows then have the last one's spans
        cuts = cut_into_spans([(row.start, row.index + 1) for row in (batch[-1:] if is_shared else batch)])
        for number, row in enumerate(batch):
            own = cuts[0 if is_shared else number]
            assert row.index < row.cache.capacity  # a kernel would write beyond the cache
            tensors = [*row.cache.buffers.values(), *(part for state in row.cache.states.values() for part in state)]
            rows[number] = [0 if is_shared else len(lines), len(own), row.index, *map(Tensor.data_ptr, tensors)]
            if not (is_shared and number):
                lines += [(number, start, end) for start, end in own]
        spans[: len(lines)] = lines
        both = torch.from_numpy(np.concatenate([rows, spans], axis=None)).pin_memory()
        for table in self.tables.values():
            table.copy_(both, non_blocking=True)

    def rows(self, device: torch.device) -> Tensor:
        return self.tables[device][: self.sizes[0]]

    def spans(self, device: torch.device) -> Tensor:
        return self.tables[device][self.sizes[0] :]
