"""`search`: rank the moments of any amount of footage."""

import argparse
import contextlib
from pathlib import Path

from cli import flags
from cli.terminal import print_json, print_notes, progress_bar
from models.conversation import Attachment
from models.errors import UserError, printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.clips import ClipOptions
from models.tasks.footage import videos_in
from models.tasks.search import outputs
from models.tasks.search.results import Result, SearchOptions
from models.tasks.search.searcher import Search
from models.utils.time_of_day import later, readable
from models.utils.units import format_time

VERDICTS = {True: "confirmed", False: "rejected", None: "unchecked"}


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    names = list(arguments.videos or ())
    if arguments.like and arguments.text and (not names or Path(arguments.text).expanduser().exists()):
        names, arguments.text = [arguments.text, *names], ""  # with a picture, the words may be left out
    options, clips = flags.own(arguments, SearchOptions), flags.own(arguments, ClipOptions)
    options.check(has_example=bool(arguments.like))
    if not names or "" in names:
        raise UserError("Name a video or a folder after the query.")
    example = Attachment(like := Path(arguments.like).expanduser(), like.name) if arguments.like else None
    videos = videos_in([Path(name).expanduser() for name in names])
    output = outputs.output_file(Path(arguments.output).expanduser(), arguments.overwrite) if arguments.output else None
    with contextlib.closing(Manager(settings, cache=flags.cache(arguments))) as manager:
        search, clips = Search(manager, videos, options, example, settings.generation), clips.prepared()
        manager.apply(settings)
        with progress_bar() as show:
            findings = outputs.run(search, clips, show)
    if arguments.json:
        print_json(findings.to_json())
    else:
        print(printable("\n".join(map(_line, findings.results))).encode(errors="replace").decode(), flush=True)
        print_notes(findings.notes, arguments.verbose)
    if output:
        print_notes(output.notes, arguments.verbose)
        outputs.save(findings, output)
    return 0


def _line(result: Result) -> str:
    recording, span = result.recording, f"{format_time(result.start)}-{format_time(result.end)}"
    clock = readable(later(recording.clock, result.time), with_date=True)
    cells = [f"{result.score:.3f}", f"{VERDICTS[result.confirmed]:9}", clock, recording.camera, recording.file, span]
    return "  ".join(filter(None, cells))
