"""`scan`: watch footage of any length."""

import argparse
import contextlib
from pathlib import Path

from cli import flags
from cli.terminal import print_json, print_notes, progress_bar
from models.errors import printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.clips import ClipOptions
from models.tasks.footage import videos_in
from models.tasks.scan import formats
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import ScanOptions, Timeline
from models.utils.units import format_time

GAPS_SHOWN = 20


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    options = flags.own(arguments, ScanOptions)
    clips = flags.own(arguments, ClipOptions)
    options.check(writes_clips=bool(clips.clips))
    cache = flags.cache(arguments)
    videos = videos_in([Path(name).expanduser() for name in arguments.videos], cache.of(""))
    output = formats.output_file(Path(arguments.output).expanduser(), arguments.overwrite) if arguments.output else None
    clips = clips.prepared()
    with contextlib.closing(Manager(settings, cache=cache)) as manager:
        scan = Scan(manager, videos, options, settings.generation)
        manager.apply(settings)
        with progress_bar() as show:
            scan.run(show, clips, output)
    timeline = scan.timeline
    if arguments.json:
        print_json(timeline.to_json())
    else:
        gaps = [f"Not recorded: {line}" for line in formats.gap_lines(timeline)]
        lines = [*_lines(timeline), *gaps[:GAPS_SHOWN]]
        if len(gaps) > GAPS_SHOWN:
            lines.append(f"And {len(gaps) - GAPS_SHOWN:,} more gaps, which --output lists.")
        print(printable("\n".join(lines)).encode(errors="replace").decode(), flush=True)
        print_notes(timeline.notes, arguments.verbose)
    if output:
        scan.save(output)
    return 0


def _lines(timeline: Timeline) -> list[str]:
    if timeline.find:
        found = [f"{formats.span(timeline, one.start, one.end)}  {one.score:.2f}" for one in timeline.matches]
        if timeline.inconclusive:
            nearest = (f"Nearest in the index: {_moment(timeline, time)}" for time in timeline.nearest)
            return [f"{timeline.find}: {timeline.no_match}", *nearest]
        return found or [f"Not found: {timeline.find}"]
    windows = [
        f"{formats.span(timeline, one.start, one.end)}  {formats.window_text(one)}"
        for one in timeline.in_order_of_time(timeline.windows)
    ]
    return [*windows, "", f"Summary: {timeline.summary}"] if timeline.summary else windows


def _moment(timeline: Timeline, time: float) -> str:
    recording, seconds = timeline.locate(time)
    return f"{recording.file} at {format_time(seconds)}"
