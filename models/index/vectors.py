"""Embeddings as they are stored and compared: a byte for each number, and a scale for each vector."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

Array = np.ndarray[Any, Any]
BLOCK = 256  # vectors that are widened to floats at once, so that they stay in the processor's cache
PLACE = np.dtype([("frame", "i8"), ("time", "f8"), ("start", "f8"), ("end", "f8")])


@dataclass(frozen=True)
class Moments:
    """Some frames of one video in order, or some pages of a document. Each stands for the stretch around it."""

    places: Array  # of PLACE
    codes: Array  # [moments, width]
    scales: Array

    @classmethod
    def of(cls, places: Array, vectors: Array) -> Self:
        scales = np.abs(vectors).max(1).clip(1e-9) / 127
        return cls(places, np.rint(vectors / scales[:, None]).astype(np.int8), scales.astype(np.float32))

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(one, name) for one in pieces]) for name in ("places", "codes", "scales")))

    def __getitem__(self, chosen: slice) -> "Moments":
        return Moments(self.places[chosen], self.codes[chosen], self.scales[chosen])

    def to_bytes(self) -> bytes:
        data = b"".join(
            [len(self.places).to_bytes(4), self.places.tobytes(), self.scales.tobytes(), self.codes.tobytes()]
        )
        return zlib.crc32(data).to_bytes(4) + data

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self | None:
        """Returns None for data that is missing or damaged."""
        if not data or len(data) <= 8 or zlib.crc32(memoryview(data)[4:]) != int.from_bytes(data[:4]):
            return None
        places = np.frombuffer(data, PLACE, count := int.from_bytes(data[4:8]), 8)
        scales = np.frombuffer(data, np.float32, count, 8 + places.nbytes)
        return cls(
            places, np.frombuffer(data, np.int8, offset=8 + places.nbytes + scales.nbytes).reshape(count, -1), scales
        )

    def similarities(self, queries: Array) -> Array:
        """[moments] for one vector, and [moments, queries] for several."""
        blocks = (self.codes[at : at + BLOCK].astype(np.float32) for at in range(0, len(self.codes), BLOCK))
        return (np.concatenate([block @ queries.T for block in blocks]).T * self.scales).T

    def number_at(self, time: float) -> int:
        return max(0, int(np.searchsorted(self.places["start"], time, "right")) - 1)
