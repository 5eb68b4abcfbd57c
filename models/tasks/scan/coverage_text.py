"""Tells a model what a scan could not have seen: when each camera was not recording, and which files were left out."""

from datetime import datetime

from ...media.footage.coverage import Gap
from ...utils.time_of_day import as_iso, readable, wall_time
from .timeline import Timeline

MOST_GAPS, MOST_CAMERAS, MOST_FILES = 12, 16, 5
UNKNOWN = "What happened while nothing was recorded is not known. If asked about such a time, say that."


def say_times(start: datetime, end: datetime) -> str:
    is_same_day = wall_time(start).date() == wall_time(end).date()
    return f"{readable(as_iso(start), with_date=True)} to {readable(as_iso(end), with_date=not is_same_day)}"


def say_gap(gap: Gap) -> str:
    return f"Nothing was recorded{f' by {gap.camera}' * bool(gap.camera)} from {say_times(gap.start, gap.end)}."


def describe_coverage(timeline: Timeline, most_gaps: int = MOST_GAPS) -> str:
    """Empty for footage of one camera, with no time of day, of which nothing is missing."""
    coverage, lines = timeline.coverage, []
    for camera in coverage.cameras[:MOST_CAMERAS]:
        if spans := coverage.spans(camera):
            which = (
                f"The camera {camera}"
                if camera
                else "The other footage"
                if len(coverage.cameras) > 1
                else "The footage"
            )
            lines.append(f"{which} runs from {say_times(spans[0][0], spans[-1][1])}, and has nothing before or after.")
        elif camera:
            lines.append(f"One camera is {camera}.")
    longest = sorted(coverage.gaps, key=lambda gap: gap.start - gap.end)[:most_gaps]
    lines += map(say_gap, sorted(longest, key=lambda gap: gap.start))
    if more := len(coverage.gaps) - len(longest):
        lines.append(f"There are {more} shorter gaps too.")
    if names := timeline.left_out:
        listed = ", ".join(names[:MOST_FILES]) + ", …" * (len(names) > MOST_FILES)
        lines.append(f"These files could not be watched: {listed}.")
    return "\n".join([*lines, *[UNKNOWN] * bool(coverage.gaps or names)])
