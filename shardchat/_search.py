"""A search of indexed footage, and what it finds."""

from collections.abc import Iterable, Mapping
from typing import Any

from ._files import File, attach
from ._footage import as_path, sorted_options, videos_of
from ._options import StrPath
from ._progress import status_line
from ._results import Fields
from .models.serving.manager import Manager
from .models.tasks.search.results import SearchOptions
from .models.tasks.sources import Sources


class Result(Fields):
    """Neighbouring moments of one file. Times are seconds from that file's first frame."""

    file: str
    camera: str  #: Empty where there is only one.
    time: float  #: Of the best of the moments, which is the one that the model saw.
    start: float
    end: float
    clock: str  #: The time of day at `time`, or "" if it is not known.
    score: float  #: The index's similarity. It ranks the results of one search, and is no probability.
    confirmed: bool | None  #: The model's verdict. None if it could not look or judge, which a note explains.


class Findings(Fields):
    """What a search found, with the fields of `search --json`."""

    results: list[Result]  #: The best first.
    notes: list[str]


def findings_of(
    manager: Manager,
    videos: Iterable[object],
    like: File | None,
    output: StrPath | None,
    overwrite: bool,
    asked: dict[str, Any],
    more: Mapping[str, Any],
) -> Findings:
    asked, clips, values = sorted_options("search", asked, more)
    from .models.tasks.search.searcher import Search, output_file, save  # late, since it imports numpy

    (options := SearchOptions.parse(asked)).check(has_example=like is not None)
    files = videos_of(videos)
    file = None if output is None else output_file(as_path(output), overwrite)
    sources = Sources()
    example = None if like is None else attach(like, sources)
    with status_line() as show:
        search = Search(manager, files, options, example, manager.settings.generation.replace(**values))
        search.run(lambda progress: show(progress.text), clips.prepared(), file)
    if file:
        save(search.findings, file)
    fields = search.findings.to_json()
    return Findings(fields, results=[*map(Result, fields["results"])])
