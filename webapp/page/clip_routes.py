"""All the matches of a scan as one download."""

import contextlib
import threading
import zipfile

import fastapi
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response

from models.conversation import Attachment
from models.errors import UserError
from models.media.footage.recordings import Recording
from models.tasks.clips import ClipWriter
from models.utils.scratch import Scratch
from models.utils.slots import Slots
from webapp.chat.chats import Chats
from webapp.http import downloads
from webapp.page.viewer_routes import Id, while_wanted
from webapp.scans.scans import scan_in


def routes(chats: Chats) -> fastapi.APIRouter:
    router, one_at_a_time = fastapi.APIRouter(), Slots(1)

    def archive(owner: str, conversation: str, scan: str, cancelled: threading.Event) -> Response:
        stored = chats.load(owner, conversation)
        asked, timeline = scan_in(stored.entry(scan)), chats.scans.snapshot(owner, conversation, scan).timeline

        def file_of(recording: Recording) -> Attachment:
            file = chats.state.attachment(owner, conversation, asked.files[recording.index])
            return file.select(crop=asked.options.crop or file.selection.crop)

        spans = [(match.start, match.end) for match in timeline.in_order_of_time(timeline.matches)]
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
            target, media_type="application/zip", headers=downloads.named("clips.zip"), background=removal
        )

    @router.get("/page/clips/{conversation}/{scan}")
    async def clips(request: fastapi.Request, conversation: Id, scan: Id) -> Response:
        owner = request.scope["visitor"].owner
        return await while_wanted(request, lambda cancelled: archive(owner, conversation, scan, cancelled))

    return router
