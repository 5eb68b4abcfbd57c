"""`search`: rank the moments of any amount of footage."""

import argparse
import contextlib
import gc
import time
from collections.abc import Callable
from pathlib import Path

from cli import flags
from cli.terminal import err, print_json, print_notes, progress_bar
from models.conversation import Attachment
from models.errors import UserError, printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.clips import ClipOptions
from models.tasks.footage import videos_in
from models.tasks.pace import TaskProgress
from models.tasks.search.results import SearchOptions, SearchResult
from models.tasks.search.searcher import Search, output_file, save
from models.utils.time_of_day import readable
from models.utils.units import format_time

QUIET_SECONDS = 5
FOR_MUCH_FOOTAGE = (700, 10, 1000)  # a month is a million lasting objects, which each full collection would visit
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
    gc.set_threshold(*FOR_MUCH_FOOTAGE)
    cache = flags.cache(arguments)
    videos = videos_in([Path(name).expanduser() for name in names], cache.of("").lasting())
    output = output_file(Path(arguments.output).expanduser(), arguments.overwrite) if arguments.output else None
    with contextlib.closing(Manager(settings, cache=cache)) as manager:
        search = Search(manager, videos, options, example, settings.generation)
        clips = clips.prepared()
        manager.apply(settings)
        with progress_bar() as show:
            search.run(_with_best_so_far(show, search), clips, output)
    findings = search.findings
    if arguments.json:
        print_json(findings.to_json())
    else:
        print(printable("\n".join(map(_line, findings.results))).encode(errors="replace").decode(), flush=True)
        print_notes(findings.notes, arguments.verbose)
    if output:
        save(findings, output)
    return 0


def _with_best_so_far(show: Callable[[TaskProgress], None], search: Search) -> Callable[[TaskProgress], None]:
    """While a long indexing goes on, standard error gets each result that becomes the best."""
    best = 0.0
    due = time.monotonic() + QUIET_SECONDS

    def report(progress: TaskProgress) -> None:
        nonlocal best
        show(progress)
        for result in search.findings.results[:1] if search.is_indexing and time.monotonic() > due else ():
            if result.score > best:
                best = result.score
                err.print(printable(f"The best so far: {_line(result)}"))

    return report


def _line(result: SearchResult) -> str:
    span = f"{format_time(result.start)}-{format_time(result.end)}"
    clock = readable(result.clock, with_date=True)
    cells = [f"{result.score:.3f}", f"{VERDICTS[result.confirmed]:9}", clock, result.camera, result.file, span]
    return "  ".join(filter(None, cells))
