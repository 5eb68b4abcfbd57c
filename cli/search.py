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
from models.tasks.search.results import SearchOptions, SearchResult
from models.tasks.search.searcher import Search, output_file, save
from models.utils.time_of_day import readable
from models.utils.units import format_time

VERDICTS = {True: "confirmed", False: "rejected", None: "unchecked"}


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    names = list(arguments.videos or ())
    if arguments.like and arguments.text and (not names or Path(arguments.text).expanduser().exists()):
        names.insert(0, arguments.text)  # with a picture, the words may be left out
        arguments.text = ""
    options = flags.own(arguments, SearchOptions)
    clips = flags.own(arguments, ClipOptions)
    options.check(has_example=bool(arguments.like))
    if not names or "" in names:
        raise UserError("Name a video or a folder after the query.")
    example = None
    if arguments.like:
        like = Path(arguments.like).expanduser()
        example = Attachment(like, like.name)
    videos = videos_in([Path(name).expanduser() for name in names])
    output = output_file(Path(arguments.output).expanduser(), arguments.overwrite) if arguments.output else None
    with contextlib.closing(Manager(settings, cache=flags.cache(arguments))) as manager:
        search = Search(manager, videos, options, example, settings.generation)
        clips = clips.prepared()
        manager.apply(settings)
        with progress_bar() as show:
            search.run(show, clips, output)
    findings = search.findings
    if arguments.json:
        print_json(findings.to_json())
    else:
        print(printable("\n".join(map(_line, findings.results))).encode(errors="replace").decode(), flush=True)
        print_notes(findings.notes, arguments.verbose)
    if output:
        save(findings, output)
    return 0


def _line(result: SearchResult) -> str:
    span = f"{format_time(result.start)}-{format_time(result.end)}"
    clock = readable(result.clock, with_date=True)
    cells = [f"{result.score:.3f}", f"{VERDICTS[result.confirmed]:9}", clock, result.camera, result.file, span]
    return "  ".join(filter(None, cells))
