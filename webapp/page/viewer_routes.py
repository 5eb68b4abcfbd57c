"""What the viewer and the player ask of a file: what it is, a frame or a page, and a clip. Only its owner may ask.

The file is an attachment, at /files/CONVERSATION/FILE/TASK, or one in the message box, at /page/draft/TASK.
"""

import asyncio
import contextlib
import io
import math
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import fastapi
from pydantic import BaseModel, ConfigDict, Field
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse, JSONResponse, Response

from models import limits
from models.conversation import Attachment
from models.errors import UserError, unavailable
from models.media.footage.recordings import Recording, lay_out
from models.media.footage.time_range import TimeRange, divide
from models.media.loader import MediaLoader
from models.media.selection import frame_at
from models.media.source import Excerpt, Media, View, shrink
from models.notes import Text
from models.selection import Crop, Selection
from models.tasks.clips import ClipWriter
from models.utils.scratch import Scratch
from models.utils.slots import CancelledError, Slots
from models.utils.units import format_time
from webapp.chat.chats import Chats
from webapp.http.language import translator_for
from webapp.http.responses import STATUS, download_headers, download_name, error_response, time_in_name
from webapp.media import drafts
from webapp.media.attachments import Attacher
from webapp.media.drafts import DraftFile
from webapp.scans.scans import scan_in

Id = Annotated[str, fastapi.Path(pattern=r"^[0-9a-f]+$")]
Task = Literal["about", "start", "original", "frame", "piece", "clip"]
LONGEST_JPEG_EDGE = 65_500
# The browser waits while the first piece is made, so pieces are short and small.
PIECE_SECONDS = 6
PIECE_PIXELS = 1280 * 720


class Query(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    path: str = ""  # these four are of a file in the message box, as in DraftFile
    url: str = ""
    name: str = ""
    clock: str = ""
    crop: str = ""
    track: int | None = None
    page: str = ""  # the first of these pages is meant
    time: float = 0.0
    step: int = 0  # frames on from that time
    edge: int | None = Field(None, ge=1)  # of a frame to show. Without it, the frame is a download at full size
    start: str = ""
    end: str = ""


async def while_wanted(request: fastapi.Request, work: Callable[[threading.Event], Response]) -> Response:
    """A browser that stops waiting, as when the viewer is closed, sets the event that `work` is given."""
    working = asyncio.ensure_future(run_in_threadpool(work, cancelled := threading.Event()))
    while not (await asyncio.wait([working], timeout=0.5))[0]:
        if await request.is_disconnected():
            cancelled.set()
    try:
        return working.result()
    except CancelledError:
        return Response(status_code=204)
    except (UserError, OSError) as error:
        problem = unavailable(error)
        said = translator_for(request.headers)(problem.text)
        return error_response(STATUS.get(problem.code, 400), said, problem.code)


def routes(chats: Chats) -> fastapi.APIRouter:
    router = fastapi.APIRouter()
    encoders = {"clip": Slots(1), "piece": Slots(2)}  # apart, so that a long download does not hold up playing

    def find(owner: str, conversation: str, file: str) -> DraftFile | None:
        stored = chats.state.store(owner).history.load(owner, conversation)
        known = stored.files().get(file) if stored else None
        return drafts.from_file(chats.state.folder_of(owner, conversation), known) if known else None

    async def respond(request: fastapi.Request, file: DraftFile | None, task: Task, query: Query) -> Response:
        if file is None:
            return error_response(404, translator_for(request.headers)(Text("There is no such file.")), "not_found")
        owner = request.scope["visitor"].owner

        def work(cancelled: threading.Event) -> Response:
            content = Attacher(chats.state, owner).content(file)
            viewed = ViewedFile(chats.state.loader, owner, file, content, query, cancelled, encoders)
            response: Response = getattr(viewed, task)()
            return response

        return await while_wanted(request, work)

    @router.get("/files/{conversation}/{file}/{task}")
    async def attached(
        request: fastapi.Request, conversation: Id, file: Id, task: Task, query: Annotated[Query, fastapi.Query()]
    ) -> Response:
        found = await run_in_threadpool(find, request.scope["visitor"].owner, conversation, file)
        return await respond(request, found, task, query)

    @router.get("/page/draft/{task}")
    async def drafted(request: fastapi.Request, task: Task, query: Annotated[Query, fastapi.Query()]) -> Response:
        chosen = Selection(clock=query.clock, track=query.track)
        file = DraftFile(path=Path(query.path), url=query.url, name=query.name, selection=chosen)
        return await respond(request, file, task, query)

    return router


@dataclass(frozen=True)
class ViewedFile:
    loader: MediaLoader
    owner: str
    file: DraftFile
    content: Path
    query: Query
    cancelled: threading.Event
    encoders: dict[str, Slots]

    @property
    def _track(self) -> int | None:
        return self.file.selection.track if self.query.track is None else self.query.track

    def _open(self) -> Media:
        crop = Crop.parse(self.query.crop) if self.query.crop else None
        pages, clock = drafts.checked_pages(self.query.page) or "1", self.file.selection.clock
        chosen = Selection(pages=pages, crop=crop, clock=clock, track=self._track)
        return self.loader.open(0, Attachment(self.content, self.file.name, chosen), self.cancelled, user=self.owner)

    def about(self) -> Response:
        source = self._open().source
        file = self.file.model_dump(mode="json")
        file["selection"]["track"] = self._track
        return JSONResponse({"file": file, "duration": source.duration, "pages": source.page_count})

    def start(self) -> Response:
        """Gives what a player needs before it starts. It is quick, however large the file is."""
        origin = 0.0
        with contextlib.suppress(UserError):  # as of an animation. If the file is damaged, its first piece says so
            origin = self.loader.origin(Attachment(self.content, self.file.name))
        return JSONResponse({"origin": origin, "poster": self.file.selection.start or 0, "track": self._track})

    def original(self) -> Response:
        self.loader.check_is_media(Attachment(self.content, self.file.name))
        headers = download_headers(self.file.name)
        return FileResponse(self.content, media_type="application/octet-stream", headers=headers)

    def frame(self) -> Response:
        """Gives one frame or page, with the original's size and the frame's true time in the headers."""
        query, media = self.query, self._open()
        source, frames, time = media.source, tuple[int, ...](), 0.0
        details = [f"page{source.pages[0].number}"] if source.page_count else []
        if source.times:
            frames = (min(max(frame_at(source, query.time) + query.step, 0), len(source.times) - 1),)
            time = source.times[frames[0]]
            details.append(time_in_name(time))
        size = shrink(source.width, source.height, None, min(query.edge or LONGEST_JPEG_EDGE, LONGEST_JPEG_EDGE))
        [picture] = self.loader.frames(View(media, "image", *size, 0, frames), self.cancelled)
        data = io.BytesIO()
        picture.save(data, "JPEG", quality=90 if query.edge else 95, subsampling=0)
        headers = {"x-size": f"{media.origin.width}x{media.origin.height}", "x-time": f"{time:.3f}"}
        if not query.edge:
            headers |= self._named(details, ".jpg")
        return Response(data.getvalue(), media_type="image/jpeg", headers=headers)

    def piece(self) -> Response:
        """Gives the seconds from `time` on, in a form that any browser plays."""
        media = self._open()
        if not (times := media.source.times):
            raise UserError("'{name}' cannot be used: {cause}.", name=self.file.name, cause=Text("it is not a video"))
        start = min(max(self.query.time, 0.0), times[-1])
        end = min(start + PIECE_SECONDS, media.source.duration)
        return self._encoded("piece", media, start, end, PIECE_PIXELS)

    def clip(self) -> Response:
        media = self._open()
        [part] = divide(lay_out([media]), *TimeRange.parse(self.query.start, self.query.end)).parts
        first, last = part or (None, None)
        start, end = first or 0.0, min(last or math.inf, media.source.duration)
        if round(end - start, 3) > limits.EXCERPT_SECONDS:
            raise UserError(
                "A clip may be {limit} long, and this range is {length}. Choose a shorter one.",
                limit=format_time(limits.EXCERPT_SECONDS),
                length=format_time(math.ceil(end - start)),
            )
        return self._encoded("clip", media, start, end, limits.EXCERPT_PIXELS)

    def _encoded(self, task: Task, media: Media, start: float, end: float, pixels: int) -> Response:
        with contextlib.ExitStack() as stack, self.encoders[task].take(self.cancelled, lambda _: None):
            target = stack.enter_context(Scratch()) / "clip.mp4"
            piece = Excerpt(self.content.absolute(), media.source, start, end, pixels)
            [target] = self.loader.stream("excerpt", media.attachment, ([piece], target), self.cancelled)
            headers = self._named([f"{time_in_name(start)}-{time_in_name(end)}"], ".mp4")
            removal = BackgroundTask(stack.pop_all().close)
        return FileResponse(target, media_type="video/mp4", headers=headers, background=removal)

    def _named(self, details: list[str], ending: str) -> dict[str, str]:
        if self.query.crop:
            details = [*details, "part"]
        return download_headers(download_name(self.file.name, details, ending))


def scan_clip_routes(chats: Chats) -> fastapi.APIRouter:
    """Gives the routes that serve all the matches of a scan as one download, and tell whether a scan is kept."""
    router = fastapi.APIRouter()
    one_at_a_time = Slots(1)

    def archive(owner: str, conversation: str, scan: str, cancelled: threading.Event) -> Response:
        stored = chats.load(owner, conversation)
        asked, timeline = scan_in(stored.entry(scan)), chats.scans.snapshot(owner, conversation, scan).timeline

        def file_of(recording: Recording) -> Attachment:
            file = chats.state.attachment(owner, conversation, asked.files[recording.index])
            return file.select(crop=asked.options.crop or file.selection.crop)

        spans = [(match.start, match.end) for match in timeline.matches]
        with contextlib.ExitStack() as stack, one_at_a_time.take(cancelled, lambda _: None):
            folder = stack.enter_context(Scratch())
            writer = ClipWriter(chats.state.loader, timeline.files, file_of, cancelled)
            clips, notes = writer.write(spans, folder, lambda _: None)
            if not clips:
                raise UserError(notes[0]) if notes else UserError("The scan has no matches, so there are no clips.")
            with zipfile.ZipFile(target := folder / "clips.zip", "w") as zipped:
                for clip in clips:
                    zipped.write(clip, clip.name)
                    clip.unlink()
                if notes:
                    zipped.writestr("notes.txt", "\n".join(notes).encode(errors="replace"))
            removal = BackgroundTask(stack.pop_all().close)
        return FileResponse(
            target, media_type="application/zip", headers=download_headers("clips.zip"), background=removal
        )

    @router.get("/page/lasts")
    def lasts(request: fastapi.Request) -> bool:
        """Tells whether this visitor's conversations outlast their tab."""
        return chats.state.store(request.scope["visitor"].owner).lasts

    @router.get("/page/clips/{conversation}/{scan}")
    async def clips(request: fastapi.Request, conversation: Id, scan: Id) -> Response:
        owner = request.scope["visitor"].owner
        return await while_wanted(request, lambda cancelled: archive(owner, conversation, scan, cancelled))

    return router
