"""Names in local time, on a night on which the clocks change. Only the files show whether their camera followed."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from ...utils.time_of_day import DAY, as_clock, from_iso, has_date, instants, is_near_clock_change
from .overlaps import SLACK, grouped

OVERRUN = timedelta(seconds=15)  # by which clips of motion overlap, since each begins a little early


def is_ambiguous(clock: str) -> bool:
    """Whether a time of day falls in the hour that is repeated, with nothing to say in which pass."""
    return _is_unsettled(clock) and len(instants(from_iso(clock))) > 1


def _is_unsettled(clock: str) -> bool:
    moment = from_iso(clock) if clock else None
    return bool(moment and has_date(moment) and not moment.tzinfo and is_near_clock_change(moment))


def settled(clocks: Sequence[str], lengths: Sequence[float]) -> list[str]:
    """One camera's clocks, as instants where it followed the change.

    It did if it has no file in the hour that is skipped, or goes twice through the hour that is repeated.
    """
    result = list(clocks)
    moments = {number: from_iso(clock) for number, clock in enumerate(clocks) if _is_unsettled(clock)}
    nights = grouped(sorted(moments, key=moments.__getitem__), lambda n: (moments[n] + 2 * DAY).astimezone().tzinfo)
    for numbers in nights.values():
        starts = [moments[number] for number in numbers]
        second = _second_pass(starts, [lengths[number] for number in numbers])
        before, after = ((starts[0] + way * 2 * DAY).astimezone().utcoffset() or timedelta() for way in (-1, 1))
        if second if after < before else all(map(instants, starts)):
            for place, number in enumerate(numbers):
                result[number] = as_clock(instants(starts[place])[-1 if place in second else 0])
    return result


def _second_pass(starts: list[datetime], lengths: list[float]) -> set[int]:
    """Which of the files, in the order of their names, were recorded after the clocks went back.

    A run of files was, if it begins in the repeated hour, and does so during another run or just as that one ends.
    """
    ends = [start + timedelta(seconds=length) for start, length in zip(starts, lengths, strict=True)]
    slack = timedelta(seconds=SLACK)
    runs: list[list[int]] = []
    for place, start in enumerate(starts):
        if run := next((run for run in reversed(runs) if abs(ends[run[-1]] - start) <= slack), None):
            run.append(place)
        else:
            runs.append([place])
    second: set[int] = set()
    for run in runs:
        start = starts[run[0]]
        if len(passes := instants(start)) < 2:
            continue
        others = [other for other in runs if other is not run and other[0] not in second]
        is_during = any(starts[other[0]] < start < ends[other[-1]] - OVERRUN for other in others)
        if is_during or any(abs(ends[other[-1]] - (passes[1] - passes[0]) - start) <= slack for other in others):
            second.update(run)
    return second
