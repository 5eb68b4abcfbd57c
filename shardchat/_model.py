"""Plans for a model, and a model that is loaded here or served elsewhere."""

import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any, Self, Unpack

from . import _types
from ._chat import Chat, Stream, status_line
from ._options import (
    File,
    Input,
    as_path,
    attach,
    batch_inputs,
    given,
    read_footage_options,
    read_options,
    video_paths,
    with_values,
)
from ._types import (
    AskOptions,
    Event,
    Findings,
    GenerationOptions,
    Options,
    Plan,
    Reply,
    Row,
    Suggestion,
    Timeline,
    release,
)
from .models.conversation import Request, question
from .models.environment import read_variables
from .models.errors import UserError, printable
from .models.hardware import gpus
from .models.hardware.cards import Card
from .models.results import Record
from .models.serving.manager import MakeBackend, Manager, make_backend
from .models.settings import Scenario, Serving, Settings, StrPath
from .models.tasks.batch.results import BatchOptions, BatchSummary
from .models.tasks.options import pop_form, pop_selection
from .models.tasks.scan.timeline import ScanOptions
from .models.tasks.search.results import SearchOptions
from .models.tasks.sources import Sources
from .models.tasks.watch.options import WatchOptions
from .models.utils import scratch


def plan(
    model: StrPath | None = None,
    cards: str | None = None,
    *,
    host_memory: int | str | None = None,
    video: float | str | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Work out where a model would go, from its config alone. For a model that is not listed, that imports torch.

    Args:
        model: A hub id or a folder. The default is the one that `load` would choose.
        cards: What is free on cards that you need not have, as in "24GiB,2x8GiB". The default is this machine's.
        host_memory: The host memory that is free beside those cards, as in "64GiB".
        video: The length of the 1080p video for which the first token is estimated. The default is "4:00".
        options: Any flag of `shardchat plan`, such as `quantize="8bit"`.

    A model that does not fit is no error: `fits` is then false, and the first note says what would fit.
    """
    settings, _ = read_options(model, options)
    from .models.planning import preview

    made = preview(settings, _cards(settings, cards), _scenario(host_memory=host_memory, video=video))
    return release(Plan, made.summary().to_json())


def suggest(
    cards: str | None = None,
    *,
    host_memory: int | str | None = None,
    video: float | str | None = None,
    **options: Unpack[Options],
) -> list[Suggestion]:
    """List the best of the listed models that fit, the best first. The arguments are as for `plan`."""
    settings, _ = read_options(None, options)
    from .models import suggestions

    found = suggestions.suggest(settings, _cards(settings, cards), _scenario(host_memory=host_memory, video=video))
    return [release(Suggestion, one.to_json()) for one in found.suggestions]


def _scenario(**given: object) -> Scenario:
    return Scenario.parse(Scenario.from_environment() | with_values(given))


def _cards(settings: Settings, cards: str | None) -> list[Card]:
    settings.check_one_machine(planning=True)
    return gpus.cards_to_plan_for(settings, read_variables(["cards"]).get("cards") if cards is None else str(cards))


def load(model: StrPath | None = None, **options: Unpack[Options]) -> "Model":
    """Load a model in a process of its own, and return when it is ready.

    Args:
        model: A hub id or a folder. The default suits the cards, as on the command line.
        options: Any flag of `shardchat ask`, such as `gpus="0,1"` or `max_frames=64`.
    """
    settings, serving = read_options(model, options)
    # A worker that is started again after a fault must find the folders, wherever the program has moved to.
    named = settings.model_dump(
        include={"model", "base_model", "language_model", "speech_model", "index_model"}, exclude_none=True
    )
    if settings.draft_model:
        named["draft"] = settings.draft_model
    folders = {name: os.path.abspath(path) for name, path in named.items() if os.path.isdir(path)}
    return Model(settings if settings.is_remote else settings.replace(**folders), make_backend, serving)


def connect(url: str, model: str | None = None, *, api_key: str | None = None, **options: Unpack[Options]) -> "Model":
    """Use the model of a running ShardChat, or of any other OpenAI-compatible server.

    Args:
        url: The server's address, such as "http://127.0.0.1:7860".
        model: Needed only if the server lists more than one.
        api_key: The server's key, if it has one.
        options: Defaults for the questions, such as `max_new_tokens=200`.
    """
    from .models.backends.peer import PeerBackend  # late, since the `openai` package takes a second

    settings, serving = read_options(model, {"backend_key": api_key, **options, "backend": str(url)})
    if not settings.is_remote:
        raise UserError(f"'{url}' is not a URL such as http://127.0.0.1:7860.")
    return Model(settings, PeerBackend, serving)


class Rows(Generator[Row, None, None]):
    """What `Model.batch` returns: a generator of rows, which also keeps their counts."""

    def __init__(self, rows: Generator[Row, None, None], summary: BatchSummary) -> None:
        self._rows = rows
        self._summary = summary

    @property
    def summary(self) -> Record:
        """What `batch --json` prints, for the rows so far: `accuracy`, `interval`, `groups` and the counts."""
        return Record(self._summary.to_json())

    def send(self, value: None) -> Row:
        return self._rows.send(value)

    def throw(self, *error: Any) -> Row:
        return self._rows.throw(*error)


class Model:
    """What `load` and `connect` return. Several threads may ask it at once.

    Leaving its `with` block, `close`, dropping the last reference and leaving the interpreter all free the cards.
    """

    def __init__(self, settings: Settings, backend: MakeBackend, serving: Serving) -> None:
        scratch.sweep()
        settings.check_one_machine()
        self._manager = Manager(settings, backend, serving.open_cache())
        self._is_verbose = serving.verbose
        self._notes_shown: set[str] = set()
        self._watches = contextlib.ExitStack()  # which end before the manager does
        self._watches.callback(self._manager.close)
        self._finalizer = weakref.finalize(self, self._watches.close)
        try:
            self._load(settings)
        except BaseException:
            self.close()
            raise

    def _load(self, settings: Settings) -> None:
        loading = self._manager.apply(settings)
        with status_line() as show:
            while not wait([loading], timeout=0.25).done:
                show(self._manager.progress.text)
        loading.result()
        self._show_notes(self._manager.notes)

    def _show_notes(self, notes: Iterable[str]) -> None:
        """Prints each note the first time that it comes, if `verbose` was asked for."""
        for note in notes:
            if self._is_verbose and note not in self._notes_shown:
                self._notes_shown.add(note)
                print(printable(f"Note: {note}"), file=sys.stderr)

    @property
    def name(self) -> str:
        """The hub id or folder, which tells what the default was."""
        return self._manager.model

    @property
    def plan(self) -> Plan | None:
        """The plan in use. None for another server's model, and while none is loaded."""
        plan = self._manager.backend and self._manager.backend.plan
        return release(Plan, plan.summary().to_json()) if plan else None

    def ask(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Reply:
        """Answer one question.

        Args:
            prompt: The question.
            files: Pictures, videos and PDFs, as paths or Pillow images.
            options: For this question alone, such as `max_new_tokens=200` or `start="1:00", end="1:30"`.
        """
        return self.chat().ask(prompt, *files, **options)

    def stream(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Stream:
        """Answer as `ask` does, but give the text piece by piece. Leaving the loop stops the answer."""
        return self.chat().stream(prompt, *files, **options)

    def scan(
        self,
        *videos: StrPath | list[StrPath],
        prompt: str | None = None,
        find: str | None = None,
        window: float | None = None,
        camera: str | Sequence[str] | None = None,
        clips: StrPath | None = None,
        pad: float | None = None,
        output: StrPath | None = None,
        overwrite: bool = False,
        **options: Unpack[AskOptions],
    ) -> Timeline:
        """Watch footage of any length. Running it again resumes, and repeats no finished window.

        Args:
            videos: Videos or folders, which make one timeline.
            prompt: What to ask of each window. By default, what happens.
            find: Give only the stretches in which this is in view, as `matches`.
            window: The most seconds in a window with change in it; 30 by default.
            camera: Only this camera, or these.
            clips: Write an MP4 of each match into this folder.
            pad: The seconds before and after each clip's match; 2 by default.
            output: Also write a `.json`, `.csv`, `.md`, `.html`, `.srt` or `.vtt` file.
            overwrite: Let `output` replace a file that no scan wrote, or that has been edited.
            options: For this scan alone, such as `start="1:00:00"` or `speech="off"`.
        """
        # These are imported late, since they import numpy.
        from .models.tasks.clips import ClipOptions
        from .models.tasks.footage import videos_in
        from .models.tasks.scan.formats import output_file
        from .models.tasks.scan.scanner import Scan

        manager = self._running()
        named = {"prompt": prompt, "find": find, "window": window, "camera": camera}
        own, generation = read_footage_options("scan", named, options)
        asked = ScanOptions.parse(own)
        clip_options = ClipOptions.parse(with_values({"clips": clips, "pad": pad}))
        asked.check(writes_clips=bool(clip_options.clips))
        files = videos_in(video_paths(videos), manager.cache.of(""))
        file = None if output is None else output_file(as_path(output), overwrite)
        scan = Scan(manager, files, asked, manager.settings.generation.replace(**generation))
        with status_line() as show:
            scan.run(lambda progress: show(progress.text), clip_options.prepared(), file)
        if file:
            scan.save(file)
        self._show_notes(scan.timeline.notes)
        return release(Timeline, scan.timeline.to_json())

    def search(
        self,
        text: str,
        *videos: StrPath | list[StrPath],
        like: File | None = None,
        top: int | None = None,
        camera: str | Sequence[str] | None = None,
        clips: StrPath | None = None,
        pad: float | None = None,
        output: StrPath | None = None,
        overwrite: bool = False,
        **options: Unpack[AskOptions],
    ) -> Findings:
        """Rank the moments of any amount of footage, indexing first what is new. The model then looks at the best.

        Args:
            text: What to look for. With `like`, it may be empty.
            videos: Videos or folders.
            like: Look for what is like this picture, a path or a Pillow image.
            top: So many results; 20 by default.
            camera: Only this camera, or these.
            clips: Write an MP4 of each result that the model has not rejected into this folder.
            pad: The seconds before and after each clip's result; 2 by default.
            output: Also write a `.json` or `.csv` file.
            overwrite: Let `output` replace a file that no search wrote.
            options: For this search alone, such as `start="@22:00"`.
        """
        # These are imported late, since they import numpy.
        from .models.tasks.clips import ClipOptions
        from .models.tasks.footage import videos_in
        from .models.tasks.search.searcher import Search, output_file, save

        manager = self._running()
        own, generation = read_footage_options("search", {"text": text, "top": top, "camera": camera}, options)
        asked = SearchOptions.parse(own)
        clip_options = ClipOptions.parse(with_values({"clips": clips, "pad": pad}))
        asked.check(has_example=like is not None)
        files = videos_in(video_paths(videos), manager.cache.of("").lasting())
        file = None if output is None else output_file(as_path(output), overwrite)
        sources = Sources()  # which keeps a Pillow image's file for as long as the search
        example = None if like is None else attach(like, sources)
        search = Search(manager, files, asked, example, manager.settings.generation.replace(**generation))
        with status_line() as show:
            search.run(lambda progress: show(progress.text), clip_options.prepared(), file)
        if file:
            save(search.findings, file)
        self._show_notes(search.findings.notes)
        return release(Findings, search.findings.to_json())

    def watch(
        self,
        *sources: StrPath | list[StrPath],
        find: str | Sequence[str],
        notify: str | Sequence[str] | None = None,
        cooldown: float | None = None,
        clips: StrPath | None = None,
        buffer: float | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Generator[Event, None, None]:
        """Follow cameras from now on, and give each event as it is confirmed. Leaving the loop stops the watch.

        Args:
            sources: A recorder's folders, or streams as "NAME=rtsp://..." or "NAME=http://...".
            find: The thing to watch for, or several.
            notify: Also send each event to this URL of Apprise's, or to these.
            cooldown: A thing that is back within so many seconds is the same event; 60 by default.
            clips: Write an MP4 of each match into this folder.
            buffer: The seconds of each stream that are kept on the disk; 60 by default.
            options: For this watch alone, such as `max_pixels=300_000`.
        """
        from .models.tasks.watch.watcher import Watch  # late, since it imports numpy

        manager = self._running()
        named = [os.fspath(one) for some in sources for one in (some if isinstance(some, list | tuple) else [some])]
        own = {"watch": named, "find": find, "notify": notify, "cooldown": cooldown, "clips": clips, "buffer": buffer}
        generation = manager.settings.generation.replace(**given(options, GenerationOptions.__annotations__))
        watch = Watch(manager, WatchOptions.parse(with_values(own)), generation, self._warn)
        watch.start()
        self._watches.callback(watch.close)

        def released() -> Generator[Event, None, None]:
            with contextlib.closing(watch):
                for event in watch.events():
                    yield release(Event, event.to_json())

        events = released()
        weakref.finalize(events, watch.close)  # a loop may never begin
        return events

    @staticmethod
    def _warn(note: str) -> None:
        warnings.warn(note, RuntimeWarning, stacklevel=1)

    def chat(self, messages: Iterable[Mapping[str, Any]] = (), **options: Unpack[GenerationOptions]) -> Chat:
        """Begin a conversation, or go on from `messages` in OpenAI's form. The options hold for all of it."""
        return Chat(self._running, self._show_notes, messages, options)

    def batch(
        self,
        inputs: Input | Iterable[Input],
        prompt: str = "",
        *,
        output: StrPath | None = None,
        overwrite: bool = False,
        captions: bool = False,
        each_page: bool = False,
        column: Mapping[str, str | Sequence[str]] | Sequence[str] | None = None,
        media_root: StrPath | None = None,
        group_by: str | None = None,
        **options: Unpack[_types.BatchOptions],
    ) -> "Rows":
        """Ask many questions side by side, and give the rows in order. Leaving the loop stops the work.

        Args:
            inputs: Folders, files, lists, Pillow images, and items as dicts, such as a Hugging Face `Dataset` gives.
            prompt: The question, for each item that has none of its own.
            output: A `.jsonl` or `.csv` file for the rows. Those that it holds already are given without asking again.
            overwrite: Let `output` replace a file that holds anything but the answers to this question.
            captions: Also write NAME.txt beside each file that has none.
            each_page: Ask about each page of a document. `output` may then be a `.md` file or a folder.
            column: Which column is the `file`, `prompt`, `options` or `expected`, as in `{"file": "videoID"}`.
            media_root: The folder of the items' files. A name there may lack its ending.
            group_by: The column for each of whose values the rows' `summary` has an accuracy.
            options: For this batch alone, such as `max_new_tokens=40` or `pages=1`.
        """
        if not isinstance(prompt, str):
            raise UserError(f"The files come first, then the prompt, which is text, not {type(prompt).__name__}.")
        from .models.tasks.batch.batch import Batch  # late, since it imports numpy
        from .models.tasks.batch.question import each_file

        settings = self._running().settings
        values = given(options, _types.BatchOptions.__annotations__)
        form = pop_form(values)
        each = each_file(*pop_selection(values))
        template = Request((question(prompt, [each]),), settings.generation.replace(**values), **form)
        self._running().check(template)
        target = None if output is None else as_path(output)
        own = {"output": target, "overwrite": overwrite, "captions": captions, "each_page": each_page}
        for_lists = with_values({"column": column, "media_root": media_root, "group_by": group_by})
        batch = Batch(batch_inputs(inputs), template, settings, BatchOptions.parse(own | for_lists))
        self._show_notes(filter(None, [batch.preview]))

        def released() -> Generator[Row, None, None]:
            """Mistakes have been raised by now, and the work begins with the loop."""
            with batch, contextlib.closing(batch.rows(self._running())) as rows:
                batch.begin(self._running())
                for row in rows:
                    self._show_notes(row.get("notes") or ())
                    yield release(Row, row)
                    self._running()  # which raises once the model is closed

        rows = released()
        weakref.finalize(rows, batch.close)  # a loop may never begin
        return Rows(rows, batch.summary)

    def close(self) -> None:
        """Free the cards and end every process. Closing again does nothing."""
        self._finalizer()

    def _running(self) -> Manager:
        if not self._finalizer.alive:
            raise UserError("This model has been closed. Ask inside its `with` block, or load it again.")
        return self._manager

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shardchat.Model {self.name}, {self._manager.state if self._finalizer.alive else 'closed'}>"
