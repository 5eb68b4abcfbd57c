"""What static/cameras.js is told of the server's watch, and the clips and frames that a visitor may ask about."""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict
from starlette.responses import JSONResponse, Response

from models.errors import UserError
from models.notes import Text
from models.tasks.watch.camera import Camera, as_jpeg, clock_at
from models.tasks.watch.options import Event
from models.utils.scratch import Scratch
from models.utils.time_of_day import readable
from webapp.auth.access import Visitor
from webapp.http import bodies
from webapp.http.language import translator_for
from webapp.http.responses import download_name
from webapp.media.drafts import DraftFile
from webapp.page.html import Templates
from webapp.page.viewer_routes import while_wanted
from webapp.state import AppState

Stretch = tuple[float, float]
SHOWN_SECONDS, SHOWN_EVENTS = 24 * 3600, 100
BEFORE, AFTER = 4.0, 8.0  # seconds around a moment that is played
NOT_CACHED = {"cache-control": "no-store"}


class Moment(BaseModel):
    """An event, or else a time, or else now."""

    model_config = ConfigDict(allow_inf_nan=False)

    camera: str
    event: int | None = None
    time: float | None = None


def routes(state: AppState) -> APIRouter:
    router = APIRouter(prefix="/page/cameras")

    def visible(visitor: Visitor) -> dict[str, Camera]:
        """Whoever may pick a folder's files may also see its cameras."""
        sees_all = visitor.oversees or visitor.sender.name in state.serving.viewer
        feeds = state.watch.feeds if state.watch else ()
        allowed = [feed for feed in feeds if sees_all or (feed.source.folder and state.media.allows(feed.folder))]
        return {camera.name: camera for feed in allowed for camera in feed.cameras}

    @router.post("")
    def listing(request: Request) -> Response:
        cameras = visible(visitor := request.scope["visitor"])
        if cameras and state.watch and (failure := state.watch.failure):
            said = failure.text if visitor.oversees else Text("The cameras are no longer being watched.")
            return JSONResponse({"failure": translator_for(request.headers)(said)})
        return JSONResponse(_findings(list(cameras.values())))

    @router.get("/picture")
    def picture(request: Request, camera: str, event: int | None = None) -> Response:
        found = visible(request.scope["visitor"]).get(camera)
        data = found and _picture(found, event)
        return Response(data, media_type="image/jpeg", headers=NOT_CACHED) if data else Response(status_code=404)

    @router.post("/part")
    async def part(request: Request) -> Response:
        """The visitor gets a copy as an upload of their own, which outlasts the stream's buffer."""
        visitor = request.scope["visitor"]
        body = await bodies.read(request)

        def work(_: object) -> Response:
            moment = None
            with contextlib.suppress(ValueError):
                moment = Moment.model_validate_json(body)
            if not moment or not (camera := visible(visitor).get(moment.camera)):
                raise UserError("There is no such camera.", "not_found")
            with Scratch() as folder:
                path, at = _footage(state, camera, moment, folder)
                name = download_name(camera.name.replace("/", " "), [clock_at(at).replace(":", "-")], path.suffix)
                offered = state.uploads.offer(visitor.owner, path, name)
            return JSONResponse(DraftFile(path=offered, name=name).model_dump(mode="json"))

        return await while_wanted(request, work)

    return router


def _picture(camera: Camera, event: int | None) -> bytes | None:
    if event is None:
        return as_jpeg(camera.preview) if camera.preview else None
    rows = camera.store.run("SELECT picture FROM events WHERE id = ? AND camera = ?", min(event, 2**62), camera.name)
    return rows[0]["picture"] if rows else None


def _footage(state: AppState, camera: Camera, moment: Moment, folder: Path) -> tuple[Path, float]:
    """Gives a clip and its start, or else a frame where the footage has gone."""
    assert state.watch
    at = min(moment.time or camera.time - 1, camera.time - 1)
    start, end = (at - BEFORE, at + AFTER) if moment.time else (at - BEFORE - AFTER, at + 1)
    own = "SELECT * FROM events WHERE id = ? AND camera = ?"
    for row in camera.store.run(own, min(moment.event, 2**62), camera.name) if moment.event is not None else ():
        at = row["start"]
        start, end = at - BEFORE, min(row["end"] + BEFORE, at + 30)
        clip = Event.model_validate_json(row["event"]).clip
        if clip and row["clip_stage"] and Path(clip).is_file():
            return Path(clip), start
    try:
        state.watch.clips.write(camera, start, end, target := folder / "clip.mp4", holding=at)
    except UserError:
        if moment.time or not (picture := _picture(camera, moment.event)):
            raise
        (target := folder / "frame.jpg").write_bytes(picture)
        return target, at
    return target, start


def _findings(cameras: list[Camera]) -> dict[str, Any]:
    latest = "SELECT * FROM events WHERE camera = ? ORDER BY id DESC LIMIT ?"
    told = {camera: camera.store.run(latest, camera.name, SHOWN_EVENTS) for camera in cameras}
    rows = sorted(itertools.chain(*told.values()), key=lambda row: -row["start"])[:SHOWN_EVENTS]
    since = max((camera.time for camera in cameras), default=0.0) - SHOWN_SECONDS
    watched = {camera: _watched(camera, since, told[camera]) for camera in cameras}
    origin = min((start for stretches in watched.values() for start, _ in stretches), default=0.0)
    return {
        "cameras": [
            {"name": one.name, "isOffline": one.is_offline, "time": one.preview and one.time} for one in cameras
        ],
        "events": [json.loads(row["event"]) | {"id": row["id"], "clip": None} for row in rows],
        "origin": origin,
        "found": _as_a_scan(watched, told, origin),
    }


def _as_a_scan(watched: dict[Camera, list[Stretch]], told: dict[Camera, list[Any]], origin: float) -> dict[str, Any]:
    """Lays the stretches that were watched out as a scan's files are, so that the same lanes draw them."""
    files: list[dict[str, Any]] = []
    matches = []
    gaps = []
    for camera, stretches in watched.items():
        for start, end in stretches:
            offset = (files[-1]["end"] if files else 0) - start
            place = {"camera": camera.name, "place": start - origin, "clock": clock_at(start)}
            files.append({"start": start + offset, "end": end + offset, **place})
            for row in told[camera]:
                if row["kind"] == "match" and start - 1 <= row["start"] <= end:
                    last = end if row["is_open"] else min(end, row["end"])
                    matches.append({"start": max(start, row["start"]) + offset, "end": last + offset})
        for (_, start), (end, _) in itertools.pairwise(stretches):
            when = " – ".join(readable(clock_at(time), with_date=True) for time in (start, end))
            gaps.append({"camera": camera.name, "start": start - origin, "end": end - origin, "when": when})
    length = max((end - origin for stretches in watched.values() for _, end in stretches), default=0)
    names = [camera.name for camera, stretches in watched.items() if stretches]
    axis = {"length": length, "clock": clock_at(origin), "hasDates": True, "cameras": names, "gaps": gaps}
    return {"axis": axis, "files": files, "windows": [], "matches": matches}


def _watched(camera: Camera, since: float, told: list[Any]) -> list[Stretch]:
    """The stretches in which a camera was followed, without the parts that were skipped."""
    skipped = sorted((row["start"], row["end"]) for row in told if row["kind"] == "behind")
    followed = "SELECT max(start, ?2), end FROM watched WHERE camera = ?1 AND end > ?2 ORDER BY start"
    left = []
    for start, end in camera.store.run(followed, camera.name, since):
        for first, last in skipped:
            if first < end and last > start:
                left.append((start, first))
                start = last
        left.append((start, end))
    return [(start, end) for start, end in left if end > start]


def script_markup(view: Templates) -> dict[str, str]:
    return {"camera": view["findings"].camera()}


def script_words(view: Templates) -> dict[str, str]:
    t = view.t
    return {
        "offline": t("Offline"),
        "online": t("Back online"),
        "behind": t("Not fully watched"),
        "live": t("Watching"),
        "noEvents": t("Nothing has happened yet."),
    }
