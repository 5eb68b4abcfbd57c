"""Gradio's API: `/ask`, `/scan` and `/search`, for `gradio_client` and as MCP tools.

Gradio shows each function's docstring to agents, and reads its `Args`. It handles no files here: a file is a text, or
the object by which `gradio_client` names an upload.
"""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import gradio as gr

from models import conversation
from models.conversation import Attachment, Delta, Progress, Request
from models.errors import UserError, queue_full, unavailable
from models.media.footage.time_range import TimeRange
from models.notes import Note, Text, is_routine
from models.protocol.reader import FILE_ID_SCHEME, default_name
from models.selection import Selection
from models.serving.pool import Offer
from models.serving.prepare import by_opening, prepare
from models.settings import Generation
from models.tasks.footage import Videos
from models.tasks.inputs import say_passed_over
from models.tasks.options import pop_selection
from models.tasks.pace import TaskProgress
from models.tasks.scan.scanner import Scan
from models.tasks.scan.timeline import ScanOptions
from models.tasks.search.results import SearchOptions
from models.tasks.search.searcher import Search
from webapp.chat.chats import Chats
from webapp.http.middleware import SENDER
from webapp.jobs import TaskJob
from webapp.media import picker
from webapp.media.drafts import DraftFile
from webapp.media.sources import Sources
from webapp.media.spool import Spool
from webapp.media.stored_files import FILE_ID
from webapp.page import gradio_internals
from webapp.page.widgets import visitor
from webapp.scans.searches import videos_to_search

POLL_SECONDS = 0.25
UNWATCHED_SECONDS = 10  # after which a task whose client has gone is stopped
PARAMETERS = ("start", "end", "pages", "find", "prompt", "top")


def _as_parameter(name: str, value: str) -> str | None:
    return f"`{name}`" if name in PARAMETERS else None


class Call:
    """One call of an endpoint, with its files."""

    def __init__(self, chats: Chats, request: gr.Request, model: str | None) -> None:
        self.state, self.visitor = chats.state, visitor(request)
        self.is_mcp = gradio_internals.is_from_mcp(request)
        self.offer: Offer = self.state.models.find(model or "")
        self.generation: Generation = self.state.models.generation(self.offer)
        self._settings = self.state.manager.settings
        self._spool = Spool(self.state.uploads.folder, self._settings.max_upload, self._settings.max_attachments)
        self._sources = Sources(self.state, self._spool, self.visitor)
        self._uploads: list[Path] = []
        SENDER.set(self.visitor.sender)

    async def files(self, given: Any, takes_folders: bool = False) -> Videos:
        given = given if isinstance(given, list) else [given] if given else []
        self.offer.manager.admission.check_count(len(given))
        passed_over: list[Path] = []

        def find() -> list[Attachment | UserError]:
            numbered = enumerate(given, start=1)
            return [file for number, one in numbered for file in self._find(one, number, takes_folders, passed_over)]

        found = await asyncio.to_thread(find)
        await self._sources.fetch(self._settings)
        return Videos(found, say_passed_over(passed_over))

    def _find(self, given: Any, number: int, takes_folders: bool, passed_over: list[Path]) -> list[Attachment]:
        name = default_name(number)
        if isinstance(given, dict):
            self.state.uploads.check(self.visitor.owner, str(given.get("path")))
            self._uploads.append(path := Path(given["path"]))
            return [Attachment(path, path.name)]
        url = str(given)
        if url.startswith("data:"):
            try:
                (path := self._spool.new_path()).write_bytes(base64.b64decode(url.partition(",")[2]))
            except ValueError:
                raise UserError("'{name}' is not valid base64.", name=name) from None
            return [Attachment(path, name)]
        if url.startswith("/"):
            url = Path(url).as_uri()
        if takes_folders and url.startswith("file:"):
            [files] = picker.videos(self.state.media, [DraftFile(url=url, name=name)], passed_over)
            return [self.state.attachment(self.visitor.owner, "", file) for file in files]
        return [self._sources.attach(f"{FILE_ID_SCHEME}:{url}" if FILE_ID.fullmatch(url) else url, name)]

    def close(self) -> None:
        self._spool.close()
        self.state.uploads.discard(self.visitor.owner, self._uploads)


@contextlib.contextmanager
def _calling(chats: Chats, request: gr.Request, model: str | None) -> Iterator[Call]:
    try:
        with contextlib.closing(Call(chats, request, model)) as call:
            yield call
    except (UserError, OSError) as error:
        raise gr.Error(unavailable(error).text.worded(_as_parameter), print_exception=False) from None


def _show(progress: Progress | TaskProgress | None) -> None:
    if progress:
        gr.Progress()((progress.done, progress.total or None), Note.of(progress.text).worded(_as_parameter))


def _range(**typed: Any) -> tuple[Selection, TimeRange]:
    return pop_selection({name: value for name, value in typed.items() if value not in ("", None)})


class Endpoints:
    def __init__(self, chats: Chats) -> None:
        self._chats = chats
        for endpoint in (self.ask, self.scan, self.search):
            gr.api(endpoint, api_name=endpoint.__name__, concurrency_limit=None)

    async def ask(
        self,
        request: gr.Request,
        question: str,
        files: list[str] = [],  # noqa: B006 - Gradio shows the default, and nothing changes it
        model: str = "",
        start: str = "",
        end: str = "",
        pages: str = "",
    ) -> AsyncIterator[str]:
        """Has a local vision model answer a question about videos, pictures or PDFs. The answer grows as it is written.

        Args:
            question: What to ask.
            files: Each is a path under the server's media folder, a URL that it allows, a data URL or a file id.
            model: One of the server's models. Leave it empty for the default.
            start: Where to begin in the video, in seconds or as 1:30.
            end: Where to end in the video.
            pages: The pages of a PDF, such as 5-6.
        """
        with _calling(self._chats, request, model) as call, call.state.manager.admission.admitting() as submit:
            manager, text = call.offer.manager, ""
            attachments = [file for file in (await call.files(files)).files if isinstance(file, Attachment)]
            message = conversation.question(str(question or ""), attachments)
            asked = Request((message,), call.generation, sender=call.visitor.sender)
            manager.check(asked)
            inspect = by_opening(manager.loader, user=asked.cache_owner)
            prepared = await asyncio.to_thread(prepare, asked, inspect, *_range(start=start, end=end, pages=pages))
            async with contextlib.aclosing(aiter(submit(manager.admission, prepared.request))) as events:
                async for event in events:
                    if isinstance(event, Progress):
                        _show(event)
                    elif isinstance(event, Delta):
                        text = ("" if event.retracts else text) + ("" if event.is_reasoning else event.text)
                    else:
                        text = _with_notes(event.text, event.notes, call.is_mcp)
                    yield text

    async def scan(
        self,
        request: gr.Request,
        files: list[str],
        find: str = "",
        prompt: str = "",
        model: str = "",
        start: str = "",
        end: str = "",
    ) -> AsyncIterator[dict]:
        """Watches footage of any length, and gives a timeline of what happens, or the times when a thing is in view.

        Args:
            files: Videos or folders of them, given as for ask.
            find: A thing to look for, such as a person. Leave it empty for a timeline with a summary.
            prompt: What to ask of each stretch of the timeline, in place of what happens.
            model: One of the server's models. Leave it empty for the default.
            start: Where to begin, in seconds or as 1:30.
            end: Where to end.
        """
        with _calling(self._chats, request, model) as call:
            times = _range(start=start, end=end)[1]._asdict()
            options = ScanOptions.parse({"find": find or "", "prompt": prompt or "", **times})
            videos = await _footage(call, files)
            scan = Scan(call.offer.manager, videos, options, call.generation, True, sender=call.visitor.sender)
            async for news in self._run(call, scan, scan.timeline.to_json):
                yield news

    async def search(
        self, request: gr.Request, text: str, files: list[str], top: int = 20, model: str = ""
    ) -> AsyncIterator[dict]:
        """Ranks the moments of any amount of footage by how well they match some words. It is quick the second time.

        Args:
            text: What to look for, in a few words.
            files: Videos or folders of them, given as for ask.
            top: How many results to give.
            model: The one of the server's models that confirms them. Leave it empty for the default.
        """
        with _calling(self._chats, request, model) as call:
            options = SearchOptions.parse({"text": text or "", "top": top})
            sender = call.visitor.sender
            urls = [Path(one).as_uri() if str(one).startswith("/") else str(one) for one in files or ()]
            if isinstance(files, list) and urls and all(url.startswith("file:") for url in urls):
                chosen = [DraftFile(url=url, name="") for url in urls]
                videos, index_of = await asyncio.to_thread(videos_to_search, call.state, sender.user, chosen)
            else:
                videos, index_of = await _footage(call, files), sender.user
            search = Search(call.offer.manager, videos, options, None, call.generation, True, sender, index_of)
            async for news in self._run(call, search, search.findings.to_json):
                yield news

    async def _run(self, call: Call, task: Scan | Search, result: Callable[[], Any]) -> AsyncIterator[Any]:
        """Gives the progress again and again, by which Gradio notices a client that has gone, and then the result."""
        tasks, most = self._chats.tasks, call.offer.manager.settings.max_queue
        if sum(bool(job.place) for job in tasks.listed()) > most:
            raise queue_full(most)
        job = TaskJob(call.state, call.visitor.owner, task)
        tasks.start(job, (self._chats.scans if isinstance(task, Scan) else self._chats.searches).slots)
        try:
            while not job.ended.is_set():
                job.abandoned_at = time.monotonic() + UNWATCHED_SECONDS
                _show(job.progress)
                yield {"progress": job.progress and job.progress.text}
                await asyncio.sleep(POLL_SECONDS)
        finally:
            tasks.drop(job)
        if job.error or not job.is_whole:
            raise UserError(job.error or Text("The server is shutting down."))
        yield json.dumps(result(), ensure_ascii=False) if call.is_mcp else result()


async def _footage(call: Call, files: Any) -> Videos:
    videos = await call.files(files, takes_folders=True)
    if not videos.files:
        raise UserError("Name a video or a folder.")
    return videos


def _with_notes(text: str, notes: list[Note], is_mcp: bool) -> str:
    """An agent reads the notes after the answer. A program gets them as Gradio's warnings."""
    worded = [note.worded(_as_parameter) for note in notes if not is_routine(note)]
    if is_mcp:
        return "\n\n".join([text, *(f"Note from the server: {note}" for note in worded)])
    for note in worded:
        gr.Warning(note)
    return text
