"""`scan`: watch footage of any length."""

import argparse
import contextlib
from dataclasses import replace
from pathlib import Path

from cli import flags
from cli.progress import progress_bar
from cli.terminal import print_json, print_notes
from models.errors import printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.pace import TaskProgress
from models.tasks.scan import formats
from models.tasks.scan.footage import videos_in
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import ScanOptions, Timeline


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    given = {name: value for name in ScanOptions.model_fields if (value := getattr(arguments, name)) is not None}
    options, files = ScanOptions.parse(given), videos_in([Path(name).expanduser() for name in arguments.videos])
    output = arguments.output and formats.output_file(Path(arguments.output).expanduser(), arguments.overwrite)
    with contextlib.closing(Manager(settings, cache=flags.cache(arguments))) as manager:
        scan = Scan(manager, files, options, settings.generation)
        manager.apply(settings)
        with progress_bar() as show, contextlib.closing(scan.events()) as events:
            for event in events:
                if isinstance(event, TaskProgress):
                    show(event)
        timeline = replace(scan.timeline, notes=manager.notes + scan.timeline.notes)
    if arguments.json:
        print_json(timeline.to_json([]))
    else:
        print(printable("\n".join(_lines(timeline))).encode(errors="replace").decode(), flush=True)
        print_notes(timeline.notes)
    if output:
        formats.save(timeline, output)
    return 0


def _lines(timeline: Timeline) -> list[str]:
    if timeline.find:
        found = [f"{formats.span(timeline, one.start, one.end)}  {one.score:.2f}" for one in timeline.matches]
        return found or [f"Not found: {timeline.find}"]
    windows = [
        f"{formats.span(timeline, one.start, one.end)}  {'(still) ' * one.still}{' '.join(one.text.split())}"
        for one in timeline.windows
    ]
    return [*windows, "", f"Summary: {timeline.summary}"] if timeline.summary else windows
