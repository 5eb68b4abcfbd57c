"""A server that may be another ShardChat. If it is, it gets files as they are, and tells what it showed its model."""

import asyncio
import threading
from typing import Any

from ..conversation import Message, Reply, Request, Shown
from ..media.source import Media
from ..utils.units import MIB
from .base import Sink
from .parts import with_whole_files
from .remote import RemoteBackend

LARGEST_SENT_WHOLE = 256 * MIB  # of one request's files, which are held in memory and sent again with each turn


class PeerBackend(RemoteBackend):
    async def write_messages(
        self, request: Request, opened: list[Message[Media]], reply: Reply, sink: Sink, cancelled: threading.Event
    ) -> list[dict[str, Any]]:
        """Frames within bounds are chosen here, since an older server would ignore the fields that give them.

        A document goes whole, with those fields: only the server knows how many pages its model can read.
        """
        generation, files = request.generation, request.attachments
        bounded = generation.max_frames or generation.fps or generation.max_pixels
        bounded = bounded or any(file.start or file.end is not None for file in files)
        has_pages = any(media.source.page_count for message in opened for media in message.attachments)
        bounded = (bounded and not has_pages) or any(
            file.frames or file.omitted or file.crop or file.time is not None for file in files
        )
        if self.is_shardchat and not bounded and sum(file.path.stat().st_size for file in files) <= LARGEST_SENT_WHOLE:
            return await asyncio.to_thread(with_whole_files, opened, generation)
        return await super().write_messages(request, opened, reply, sink, cancelled)

    def options(self, request: Request) -> dict[str, Any]:
        options = super().options(request)
        if self.is_shardchat:  # the manager here has seen to the words, whatever it found
            options["extra_body"]["transcribed"] = True
        return options

    def read_extras(self, extras: dict[str, Any], request: Request, reply: Reply) -> None:
        if not self.is_shardchat or "notes" not in extras:
            return
        notes, reply.run = extras["notes"], extras.get("run", {})
        if not reply.media:  # the files went whole, so the server's attachments are ours, in the same order
            reply.media = [Shown(**shown) for shown in extras["media"]]
            for number, file in enumerate(request.attachments, start=1):
                notes = [note.replace(f"'attachment {number}'", f"'{file.name}'") for note in notes]
        reply.notes += notes
        super().read_extras(extras, request, reply)
