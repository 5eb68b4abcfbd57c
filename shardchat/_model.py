"""A model that is loaded here, or served elsewhere."""

import os
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Self, Unpack

from ._batch import Input, Row, rows_of
from ._chat import Chat, Stream
from ._files import File
from ._options import AskOptions, BatchOptions, GenerationOptions, Options, StrPath, cache_of, settings_of
from ._progress import status_line
from ._results import Plan, Reply, as_plan
from ._scan import Timeline, timeline_of
from ._search import Findings, findings_of
from .models.errors import UserError
from .models.serving.manager import MakeBackend, Manager, make_backend
from .models.settings import Settings
from .models.utils import scratch
from .models.utils.cache import Cache


def load(model: StrPath | None = None, **options: Unpack[Options]) -> "Model":
    """Load a model in a process of its own, and return when it is ready.

    Args:
        model: A hub id or a folder. The default suits the cards, as on the command line.
        options: Any flag of `shardchat ask`, such as `gpus="0,1"` or `max_frames=64`.
    """
    settings = settings_of(model, options)
    # A worker that is started again after a fault must find the folders, wherever the program has moved to.
    named = settings.model_dump(
        include={"model", "base_model", "language_model", "speech_model", "index_model"}, exclude_none=True
    )
    if settings.draft_model:
        named["draft"] = settings.draft_model
    folders = {name: os.path.abspath(path) for name, path in named.items() if os.path.isdir(path)}
    return Model(settings if settings.is_remote else settings.replace(**folders), make_backend, cache_of(options))


def connect(url: str, model: str | None = None, *, api_key: str | None = None, **options: Unpack[Options]) -> "Model":
    """Use the model of a running ShardChat, or of any other OpenAI-compatible server.

    Args:
        url: The server's address, such as "http://127.0.0.1:7860".
        model: Needed only if the server lists more than one.
        api_key: The server's key, if it has one.
        options: Defaults for the questions, such as `max_new_tokens=200`.
    """
    from .models.backends.peer import PeerBackend  # late, since the `openai` package takes a second

    settings = settings_of(model, {"backend_key": api_key, **options, "backend": str(url)})
    if not settings.is_remote:
        raise UserError(f"'{url}' is not a URL such as http://127.0.0.1:7860.")
    return Model(settings, PeerBackend, cache_of(options))


class Model:
    """What `load` and `connect` return. Several threads may ask it at once.

    Leaving its `with` block, `close`, dropping the last reference and leaving the interpreter all free the cards.
    """

    def __init__(self, settings: Settings, backend: MakeBackend, cache: Cache | None = None) -> None:
        scratch.sweep()
        settings.check_one_machine()
        self._manager = Manager(settings, backend, cache)
        self._finalizer = weakref.finalize(self, self._manager.close)
        try:
            _follow(self._manager, self._manager.apply(settings))
        except BaseException:
            self.close()
            raise

    @property
    def name(self) -> str:
        """The hub id or folder, which tells what the default was."""
        return self._manager.model

    @property
    def plan(self) -> Plan | None:
        """The plan in use. None for another server's model, and while none is loaded."""
        plan = self._manager.backend and self._manager.backend.plan
        return as_plan(plan.summary().to_json()) if plan else None

    def ask(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Reply:
        """Answer one question.

        Args:
            prompt: The question.
            files: Pictures, videos and PDFs, as paths or Pillow images.
            options: For this question alone, such as `max_new_tokens=200` or `start="1:00", end="1:30"`.
        """
        return self.chat().ask(prompt, *files, **options)

    def stream(self, prompt: str, *files: File, **options: Unpack[AskOptions]) -> Stream:
        """As `ask`, but gives the text piece by piece. Leaving the loop stops the answer."""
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
        asked = {"prompt": prompt, "find": find, "window": window, "camera": camera, "clips": clips, "pad": pad}
        return timeline_of(self._running(), videos, output, overwrite, asked, options)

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
        asked = {"text": text, "top": top, "camera": camera, "clips": clips, "pad": pad}
        return findings_of(self._running(), videos, like, output, overwrite, asked, options)

    def chat(self, messages: Iterable[Mapping[str, Any]] = (), **options: Unpack[GenerationOptions]) -> Chat:
        """Begin a conversation, or go on from `messages` in OpenAI's form. The options hold for all of it."""
        return Chat(self._running, messages, options)

    def batch(
        self,
        inputs: Input | Iterable[Input],
        prompt: str = "",
        *,
        output: StrPath | None = None,
        overwrite: bool = False,
        captions: bool = False,
        each_page: bool = False,
        **options: Unpack[BatchOptions],
    ) -> Generator[Row, None, None]:
        """Ask many questions side by side, and give the rows in order. Leaving the loop stops the work.

        Args:
            inputs: Folders, files, lists, Pillow images, and items as dicts, such as a Hugging Face `Dataset` gives.
            prompt: The question, for each item that has none of its own.
            output: A `.jsonl` or `.csv` file for the rows. Those that it holds already are given without asking again.
            overwrite: Let `output` replace a file that holds anything but the answers to this question.
            captions: Also write NAME.txt beside each file that has none.
            each_page: Ask about each page of a document. `output` may then be a `.md` file or a folder.
            options: For this batch alone, such as `max_new_tokens=40` or `pages=1`.
        """
        switches = {"overwrite": overwrite, "captions": captions, "each_page": each_page}
        return rows_of(self._running, inputs, prompt, output, switches, options)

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


def _follow(manager: Manager, loading: Future[None]) -> None:
    with status_line() as show:
        while not wait([loading], timeout=0.25).done:
            show(manager.progress.text)
    loading.result()
