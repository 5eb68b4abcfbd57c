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
        """Frames are chosen here only where the API has no field for the choice, or the files are too large."""
        files = request.attachments
        chosen = [one.selection for one in files]
        is_chosen_here = any(one.frames for one in files) or any(
            one.omitted or (one.time, one.track) != (None, None) for one in chosen
        )
        if (
            self.server.is_shardchat
            and not is_chosen_here
            and sum(one.path.stat().st_size for one in files) <= LARGEST_SENT_WHOLE
        ):
            return await asyncio.to_thread(with_whole_files, opened, request.generation)
        return await super().write_messages(request, opened, reply, sink, cancelled)

    def extras(self, request: Request, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """The manager here has seen to the videos' words, whatever it found."""
        if not self.server.is_shardchat:
            return super().extras(request, messages)
        fields = {"transcribed": True, **request.generation.model_dump(include={"sampling"}, exclude_unset=True)}
        return fields | (
            {"prediction": {"type": "content", "content": request.prediction}} if request.prediction else {}
        )

    def read_extras(self, extras: dict[str, Any], request: Request, reply: Reply) -> None:
        if not self.server.is_shardchat or "notes" not in extras:
            return
        notes, reply.run = extras["notes"], extras.get("run", {})
        reply.drafted_tokens, reply.accepted_tokens = extras.get("drafted_tokens", 0), extras.get("accepted_tokens", 0)
        if not reply.media:  # the files went whole, so the server's attachments are ours, in the same order
            reply.media = [Shown(**shown) for shown in extras["media"]]
            for number, file in enumerate(request.attachments, start=1):
                notes = [note.replace(f"'attachment {number}'", f"'{file.name}'") for note in notes]
        reply.notes += notes
        super().read_extras(extras, request, reply)
