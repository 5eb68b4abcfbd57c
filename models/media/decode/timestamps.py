"""One steady clock for a video whose own restarts or jumps, as that of a recorder's joined files does."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

LONGEST_PAUSE = 10.0  # seconds without a frame; more is a break, in a container that is allowed breaks
LONGEST_REORDER = 2.0  # seconds by which a frame may be stored before its turn
LEEWAY = 16  # at a low frame rate, so many frames' time counts in place of those two


class TimestampRepair:
    """Give it each packet in the file's order. It moves their stamps so that a break takes one frame's time."""

    def __init__(self, stream: Any, may_jump: bool, rate: float | None = None) -> None:
        self.breaks = 0
        self.may_jump, self._second = may_jump, float(1 / stream.time_base)
        self._step = max(1, round(self._second / float(rate or stream.average_rate or stream.guessed_rate or 25)))
        self._pace = float("inf")  # how far the clock last moved on; a time-lapse may state an ordinary rate
        self._offset, self._after_keyframe = 0, False
        self._latest: int | None = None
        self._unstamped = 0  # frames since the last stamp

    def restamp(self, packet: Any) -> None:
        if packet.pts is None:
            self._unstamped += 1
            return
        if not packet.is_discard:  # an edited MP4 repeats frames that it hides, to decode those after a cut
            self._follow(packet.pts, packet.is_keyframe)
        packet.pts += self._offset
        packet.dts = None if packet.dts is None else packet.dts + self._offset

    def _follow(self, stamp: int, is_keyframe: bool) -> None:
        ahead = 0 if self._latest is None else stamp + self._offset - self._latest
        frames, self._unstamped = self._unstamped + 1, 0
        if self._latest is not None and self._is_break(ahead, is_keyframe):
            self._offset = self._latest + frames * self._step - stamp
            self.breaks += abs(ahead) > self._second  # two files that follow on may overlap by a frame or two
        elif ahead > 0:
            self._pace, self._step = ahead, max(1, ahead // frames) if frames > 1 else self._step
        self._latest = max(stamp + self._offset, stamp if self._latest is None else self._latest)
        self._after_keyframe = is_keyframe

    def _is_break(self, ahead: int, is_keyframe: bool) -> bool:
        """A keyframe is shown after every frame stored before it. Where all are keyframes, stamps may merely jitter."""
        if ahead > 0:
            return self.may_jump and ahead > max(LONGEST_PAUSE * self._second, LEEWAY * self._pace)
        if is_keyframe:
            return not self._after_keyframe or -ahead > self._step
        return -ahead > max(LONGEST_REORDER * self._second, LEEWAY * self._pace)


def between_stamps(stamps: Mapping[int, float], count: int, step: float) -> "array[float]":
    """Rising times from 0 for so many frames, of which some have a stamp. Past the last stamp, the pace holds."""
    numbers, known = np.array([*stamps] or [0]), np.sort([*stamps.values()] or [0.0])
    pace = (known[-1] - known[-2]) / (numbers[-1] - numbers[-2]) if len(known) > 1 else step
    frames = np.arange(count)
    times = np.interp(frames, numbers, known) + pace * (frames - numbers[-1]).clip(0)
    times += step * (frames - numbers[0]).clip(None, 0)
    return array("d", np.concatenate([[0], np.diff(times).clip(1e-3).cumsum()]).round(6))


def pauses(times: Sequence[float]) -> tuple[int, ...]:
    """The frames after which nothing was recorded for a long while, on a clock that went on."""
    steps = np.diff(times)
    return tuple(np.flatnonzero(steps > max(LONGEST_PAUSE, LEEWAY * np.median(steps))).tolist()) if len(steps) else ()
