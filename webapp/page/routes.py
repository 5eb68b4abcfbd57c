"""What the page's script asks of the server: an action on a conversation, and what there is to show.

These are short requests, so a tab holds no connection, and they carry all that they need, so a restart loses nothing.
"""

import asyncio
import contextlib
import json
import threading
import weakref
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response

from models.conversation import Attachment, Crop
from models.errors import UserError, unavailable
from models.media.footage.recordings import check_clock
from models.media.footage.time_range import elapsed
from models.settings import Generation
from models.tasks.scan.formats import FORMATS
from models.tasks.scan.timeline import ScanOptions
from models.utils.pages import parse_pages
from webapp.chat.chats import Chats
from webapp.chat.job import AnswerJob
from webapp.http import bodies
from webapp.http.language import LANGUAGES, preferred, translator
from webapp.http.responses import STATUS, refusal
from webapp.media import picker, previews
from webapp.media.drafts import Draft, DraftFile, Span, typed_span
from webapp.page import attachments, export, gradio_internals, saved_settings, viewer
from webapp.page.conversation_view import ConversationView
from webapp.page.examples import EXAMPLES
from webapp.page.form import shown
from webapp.page.markdown import IncrementalMarkdown
from webapp.page.plan_view import PlanView
from webapp.page.report import Report
from webapp.page.scan_view import ScanLook, ScanView, request_text
from webapp.scans.scans import scan_in

VISIBLE_SECONDS, HIDDEN_SECONDS = 10, 180  # within which a tab looks again; browsers slow a hidden tab's timers


class Action(BaseModel):
    kind: Literal[
        "send",
        "example",
        "retry",
        "edit",
        "undo",
        "drop",
        "show",
        "rename",
        "stop",
        "delete",
        "leave",
        "export",
        "prefer",
        "scan",
        "stop_scan",
        "resume_scan",
        "stretch",
        "download",
        "browse",
        "pick",
        "part",
        "clock",
    ]
    conversation: str = Field("", pattern=r"^[0-9a-f]{0,32}$")
    target: str = ""  # a message's or a file's id, an example's number, a format, a setting's name or a folder's URL
    text: str = ""
    find: str = ""
    files: list[DraftFile] = Field([], fail_fast=True)
    start: str = ""
    end: str = ""
    crop: Crop | None = None  # of a scan
    clock: str = ""
    generation: dict[str, Any] | None = None  # as typed; None until the panel has been filled in


class Look(BaseModel):
    """What a tab has already."""

    conversation: str = ""
    updated: float = 0.0
    writing: str = ""
    settled: int = 0  # the blocks of that answer
    thoughts: int = 0  # the pieces of its reasoning
    everything: bool = True  # or only the conversation
    hidden: bool = False


def routes(chats: Chats) -> APIRouter:
    router, state = APIRouter(prefix="/page"), chats.state
    pages = {
        language: Page(chats, ConversationView(translator(language), state.serving.root_path)) for language in LANGUAGES
    }

    def page_for(request: Request) -> "Page":
        return pages[preferred(request.headers.get("accept-language", ""))]

    @router.post("/look")
    async def look(request: Request) -> Response:
        page = page_for(request)
        return await page.respond(request, Look, page.look, asyncio.to_thread)

    @router.post("/act")
    async def act(request: Request) -> Response:
        page = page_for(request)  # on other threads than looking, since sending can wait for a decoder
        return await page.respond(request, Action, page.act, run_in_threadpool)

    @router.post("/scan")
    async def look_at_scan(request: Request) -> Response:
        page = page_for(request)
        return await page.respond(request, ScanLook, page.scan_view.look, asyncio.to_thread)

    @router.post("/faces")
    async def look_at_faces(request: Request) -> Response:
        page = page_for(request)
        return await page.respond(
            request,
            attachments.PreviewRequest,
            attachments.AttachmentPreviews(chats, page.view).look,
            run_in_threadpool,
        )

    @router.get("/preview")
    def preview(url: str) -> Response:
        """Of a picture under --media-dir, for the box."""
        try:
            name = picker.name_of(url)
            _, picture = previews.describe(state.loader, Attachment(state.media.find(url, name), name))
        except UserError as error:
            return refusal(error)
        return Response(picture, media_type="image/jpeg")

    return router


class Page:
    """The page in one language."""

    def __init__(self, chats: Chats, view: ConversationView) -> None:
        self.chats, self.state, self.view = chats, chats.state, view
        self.scan_view = ScanView(chats.scans, view)
        self._growing: weakref.WeakKeyDictionary[AnswerJob, IncrementalMarkdown] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    async def respond(self, request: Request, form: type[BaseModel], handler: Any, in_a_thread: Any) -> Response:
        def handle(body: bytes) -> bytes:
            bodies.check_values(body)
            try:
                asked = form.model_validate_json(body)
            except ValidationError:
                raise UserError("This page is out of date. Load it again.") from None
            answer = handler(request.scope["visitor"].owner, asked)
            return json.dumps(answer, ensure_ascii=False).encode(errors="replace")  # a model may split a character

        try:
            return Response(await in_a_thread(handle, await bodies.read(request)), media_type="application/json")
        except (UserError, OSError) as error:
            problem = unavailable(error)
            return JSONResponse({"problem": self.view.t(problem.text)}, STATUS.get(problem.code, 400))

    def look(self, owner: str, had: Look) -> dict[str, Any]:
        store, manager = self.state.store(owner), self.state.manager
        writing = self.chats.writing(owner, had.conversation)  # first, since it is stored before it is let go of
        updated = store.history.updated(owner, had.conversation) if had.conversation else None
        seen: dict[str, Any] = {}
        if updated is None:
            stores = (self.state.saved, self.state.unsaved)
            is_private = had.conversation and any(one.history.holds(had.conversation) for one in stores)
            welcome = self.view.private() if is_private else self.view.welcome()
            seen, writing = {"conversation": "", "welcome": welcome}, None
        elif (updated, writing.entry.id if writing else "") != (had.updated, had.writing):
            conversation = store.history.load(owner, had.conversation)
            if conversation is None:
                return self.look(owner, had)
            if writing and any(entry.id == writing.entry.id for entry in conversation.entries):
                writing = None
            path = conversation.path(writing.entry.parent if writing else None)
            seen = {"conversation": conversation.id, "title": conversation.title, "updated": conversation.updated}
            seen |= {"head": path[-1].id, "entries": self.view.entries(conversation, path, busy=bool(writing))}
            if path[-1].error and not (path[-1].text or path[-1].reasoning or path[-1].scan):
                seen["refusal"] = self.view.t(path[-1].error)
        if updated:
            self.chats.keep_open(owner, had.conversation, HIDDEN_SECONDS if had.hidden else VISIBLE_SECONDS)
        if writing:
            seen["writing"] = self._live(writing, had if had.writing == writing.entry.id else Look())
        if had.everything or "entries" in seen:
            titles = store.history.titles(owner) if store.lasts else []
            seen["parts"] = {
                "titles": self.view.titles(titles, had.conversation),
                "status": self.view.status(manager),
                "in-use": PlanView(self.view).in_use(manager),
            }
            seen["loaded"] = manager.ready_at if manager.backend else 0
            seen["defaults"] = {name: shown(name, value) for name, value in manager.settings.generation}
        return seen

    def _live(self, writing: AnswerJob, had: Look) -> dict[str, Any]:
        """Only the reasoning and the blocks that the tab lacks, and the block that is still growing."""
        with self._lock:
            growing = self._growing.setdefault(writing, IncrementalMarkdown())
            growing.catch_up(writing.pieces)
            blocks, tail = growing.settled[had.settled :], growing.tail
        has_begun, thoughts = writing.pieces or writing.thoughts, writing.thoughts[had.thoughts :]
        progress = self.view.progress(writing.progress) if writing.progress and not has_begun else ""
        unsaved = self.view.error(writing.unsaved) if writing.unsaved else ""
        return {
            "id": writing.entry.id,
            "thoughts": thoughts,
            "blocks": blocks,
            "tail": tail,
            "below": progress + unsaved,
        }

    def act(self, owner: str, action: Action) -> dict[str, Any]:
        chats, where, target = self.chats, (owner, action.conversation), action.target
        match action.kind:
            case "send":
                draft = Draft(text=action.text, files=action.files, span=_span_or_pages(action))
                return _begun(chats.send(*where, draft, self._generation(owner, action), replaces=target))
            case "example":
                return _begun(chats.send(*where, self._example(owner, target), self._generation(owner, action)))
            case "retry":
                return _begun(chats.retry(*where, target, _span_or_pages(action), self._generation(owner, action)))
            case "edit":
                return self._for_the_box(owner, chats.draft_of(*where, target))
            case "undo" | "drop":
                return self._for_the_box(owner, chats.undo(*where, target, answer_only=action.kind == "drop"))
            case "show":
                chats.show(*where, target)
            case "clock":
                chats.set_clock(*where, target, action.clock)
            case "rename":
                chats.rename(*where, action.text)
            case "stop":
                chats.stop(*where)
            case "delete":
                chats.delete(*where)
            case "leave":
                chats.leave(*where)
            case "export":
                return self._export(*where, target)
            case "scan":
                return self._scan(owner, action)
            case "stop_scan":
                chats.scans.stop(*where, target)
            case "resume_scan":
                chats.scans.resume(*where, target)
            case "stretch":
                return self._for_the_box(owner, chats.stretch(*where, target, _span(action)))
            case "download" if action.text in FORMATS:
                return self._download(*where, target, action.text)
            case "browse":
                return picker.listing(self.state.media, target)
            case "pick":
                chats.check_count(action.files)
                return self._for_the_box(owner, Draft(files=[file for file in action.files if file.url]))
            case "part":
                return self._for_the_box(owner, Draft(files=action.files[:1]))
            case "prefer" if target in Generation.model_fields:
                saved_settings.prefer(self.state, owner, target, (action.generation or {}).get(target))
        return {}

    def _generation(self, owner: str, action: Action) -> Generation:
        typed = saved_settings.preferences(self.state, owner) if action.generation is None else action.generation
        return saved_settings.generation(self.state, typed)

    def _scan(self, owner: str, action: Action) -> dict[str, str]:
        """Of the action's files, or of the attached video that it targets. Its text is the prompt."""
        span, names = _span(action), [file.name for file in action.files]
        if isinstance(span.end, float) and span.end <= (elapsed(span.start) or 0):
            raise UserError("The time range must end after it starts.")
        if action.clock.strip():
            check_clock(action.clock)
        options = ScanOptions.parse(
            {**action.model_dump(include={"find", "clock"}), "prompt": action.text, "crop": action.crop, **span.times}
        )
        if options.find and options.prompt:
            raise UserError("Give either a thing to find or something to ask, not both.")
        if action.target and (file := self.chats.load(owner, action.conversation).files().get(action.target)):
            names.append(file.name)
        draft = Draft(text=request_text(self.view.t, names, options), files=action.files)
        generation = self._generation(owner, action)
        conversation, scan = self.chats.scan(owner, action.conversation, draft, action.target, options, generation)
        return {"conversation": conversation, "scan": scan}

    def _example(self, owner: str, number: str) -> Draft:
        text, file = EXAMPLES[int(number)]
        paths = [Path(file)] if file else []
        files = [DraftFile(path=self.state.uploads.offer(owner, path, path.name), name=path.name) for path in paths]
        return Draft(text=self.view.t(text), files=files)

    def _for_the_box(self, owner: str, draft: Draft) -> dict[str, Any]:
        def in_the_box(file: DraftFile) -> dict[str, Any]:
            if file.url:
                address = f"/page/preview?url={quote(file.url, safe='')}"
            elif self.state.uploads.owns(owner, file.path):
                address = gradio_internals.FILE_ROUTE + quote(str(file.path))
            else:
                address = f"/files/{file.path.parent.name}/{file.path.name}"
            data = gradio_internals.file_data(file.url or file.path, file.name, self.view.root_path + address)
            data |= viewer.in_the_box(file, self.view.root_path)
            return data | ({"span": dict(file.span)} if file.span else {}) | {"clock": file.clock}

        times = draft.span.typed
        times["start"] = draft.span.pages or times["start"]
        return {"text": draft.text, "files": [in_the_box(file) for file in draft.files], **times}

    def _export(self, owner: str, conversation: str, kind: str) -> dict[str, str]:
        found, scans = self.chats.load(owner, conversation), self.chats.scans
        timelines = {one.id: scans.snapshot(owner, conversation, one.id).in_order() for one in found.path() if one.scan}
        if kind == "html":
            report = Report(self.state, found, timelines, self.view.t)
            return {"name": f"{found.title or 'chat'}.html", "text": report.as_html()}
        if kind == "json":
            return {"name": f"{found.title or 'chat'}.json", "text": export.as_json(found, timelines)}
        return {"name": f"{found.title or 'chat'}.md", "text": export.as_markdown(found, timelines, self.view.t)}

    def _download(self, owner: str, conversation: str, entry: str, ending: str) -> dict[str, str]:
        """The scan of one video is named after that video."""
        found = self.chats.load(owner, conversation)
        scan, timeline = scan_in(found.entry(entry)), self.chats.scans.snapshot(owner, conversation, entry).in_order()
        name = Path(scan.files[0].name).stem if len(scan.files) == 1 else found.title
        return {"name": name + ending, "text": export.scan_as(ending, scan, timeline, self.view.t)}


def _span(action: Action) -> Span:
    return typed_span(action.start, action.end)


def _span_or_pages(action: Action) -> Span:
    try:
        return _span(action)
    except UserError:
        with contextlib.suppress(ValueError):
            if not action.end.strip():
                return Span(pages=parse_pages(action.start))
        raise


def _begun(writing: AnswerJob) -> dict[str, str]:
    return {"conversation": writing.conversation, "answer": writing.entry.id}
