"""Finds the small patches of a picture that never rest, so that they do not count as change.

A patch is left out and nothing around it, unless it is the last digit of a line of text. Then the rest of that line is
left out too, provided that it changes as seldom as a clock's minutes do.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
TICK_DIFFERENCE, TICK_SHARE = 12, 0.13  # a cell ticks if it differs so much in this share of the samples
NOISE_MARGIN = 4.5  # times the median difference
MOST_AREA, MOST_HEIGHT = 0.012, 0.12  # of the frame, for one patch
MOST_TOTAL_AREA = 0.04  # with more than this, as in rain, all counts as change
INK = 24  # levels of 255, by which a stroke of text differs from the cells above or below it
LINE_BEFORE, LINE_AFTER = 16, 3  # the date and the hour lie within so many of the digits' heights
TENS = 1  # the digit that changes every ten seconds lies within so many


@dataclass(frozen=True)
class Patch:
    rows: slice
    columns: slice
    is_text: bool


def patches(lumas: Array, earlier: list[Patch]) -> list[Patch]:
    """From [samples, height, width]. Where a busy scene hides a clock, it is still where it was `earlier`."""
    steps = np.maximum(lumas[1:], lumas[:-1]) - np.minimum(lumas[1:], lumas[:-1])
    noise = np.sort(steps[:, 2::5, 2::5].reshape(len(steps), -1)).mean(0)
    ticks = steps > max(TICK_DIFFERENCE, int(NOISE_MARGIN * noise[len(noise) // 2]))
    counts = np.stack([third.sum(0, dtype=np.uint8) for third in np.array_split(ticks, 3)])
    restless = counts.all(0) & (counts.sum(0) >= TICK_SHARE * len(ticks))
    small = [box for box in boxes(restless) if is_small(restless, box)]
    found = [_with_its_line(rows, columns, lumas, ticks) for rows, columns in small]
    if sum(restless[box].size for box in small) > MOST_TOTAL_AREA * restless.size:
        found = [patch for patch in found if patch.is_text]
    return found if any(patch.is_text for patch in found) else found + [one for one in earlier if one.is_text]


def _runs(flags: Array, widest_gap: int = 0) -> Iterator[slice]:
    places = np.flatnonzero(flags)
    for run in np.split(places, np.flatnonzero(np.diff(places) > widest_gap + 1) + 1) if len(places) else ():
        yield slice(int(run[0]), int(run[-1]) + 1)


def is_small(cells: Array, box: tuple[slice, slice]) -> bool:
    rows, _ = box
    return bool(rows.stop - rows.start <= MOST_HEIGHT * len(cells) and cells[box].sum() <= MOST_AREA * cells.size)


def boxes(cells: Array) -> Iterator[tuple[slice, slice]]:
    for band in _runs(cells.sum(1)):
        for columns in _runs(cells[band].sum(0), widest_gap=2):
            for rows in _runs(cells[band, columns].sum(1)):
                yield slice(band.start + rows.start, band.start + rows.stop), columns


def _with_its_line(digits: slice, columns: slice, lumas: Array, ticks: Array) -> Patch:
    rows, height = slice(max(0, digits.start - 1), digits.stop + 1), digits.stop - digits.start
    line = np.median(lumas[::8, rows], axis=0)
    has_ink = np.abs(np.diff(line, axis=0)).max(0) > INK
    has_ink[columns] = True
    text = next(run for run in _runs(has_ink, widest_gap=height) if run.start <= columns.start < run.stop)
    first = max(text.start, columns.start - LINE_BEFORE * height)
    last = min(text.stop, columns.stop + LINE_AFTER * height)
    if columns.start - first < 2 * height:  # too little for the hour and the minute
        return Patch(rows, slice(max(0, columns.start - 1), columns.stop + 1), is_text=False)
    near = slice(max(0, columns.start - TENS * height - 1), columns.stop + TENS * height)
    far = np.concatenate([ticks[:, rows, first : near.start], ticks[:, rows, near.stop : last]], axis=2)
    is_quiet = int(np.count_nonzero(far.sum((1, 2)) > 2 * height)) <= 1
    return Patch(rows, slice(max(0, first - 1), last + 1) if is_quiet else near, is_text=is_quiet)
