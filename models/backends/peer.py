"""A server that may be another ShardChat. If it is, it gets files as they are, and tells what it showed its model."""

import asyncio
import threading
from dataclasses import replace
from typing import Any

from ..conversation import Attachment, Message, Request
from ..media.source import DecodedFrames, Media
from ..notes import Note
from ..protocol.reader import has_even_frames
from ..protocol.writer import Json, file_as_data_url, file_part, write_messages
from ..results import Reply, Run, Shown
from ..settings import Generation
from ..utils.units import MIB
from .base import Sink
from .remote import RemoteBackend, relayed_notes

LARGEST_SENT_WHOLE = 256 * MIB  # of one request's files, which are held in memory and sent again with each turn


class PeerBackend(RemoteBackend):
    async def write_messages(
        self, request: Request, opened: list[Message[Media]], reply: Reply, sink: Sink, cancelled: threading.Event
    ) -> list[Json]:
        if not self.server.is_shardchat or not _can_go_whole(request):
            return await super().write_messages(request, opened, reply, sink, cancelled)

        def parts_of(media: Media) -> list[Json]:
            file = _with_bounds(media.attachment, request.generation)
            return [file_part(file, "file" if media.source.page_count else media.source.kind, file_as_data_url, True)]

        return await asyncio.to_thread(write_messages, opened, parts_of)

    def extras(self, request: Request, messages: list[Json]) -> Json:
        fields = super().extras(request, messages)
        if self.server.is_shardchat:
            fields |= request.generation.model_dump(include={"sampling"}, exclude_unset=True)
            if request.prediction:
                fields["prediction"] = {"type": "content", "content": request.prediction}
        return fields

    def read_extras(self, extras: dict[str, Any], request: Request, reply: Reply) -> None:
        if not self.server.is_shardchat or "notes" not in extras:
            return
        reply.run = Run(extras.get("run", {}))
        reply.drafted_tokens = extras.get("drafted_tokens", 0)
        reply.accepted_tokens = extras.get("accepted_tokens", 0)
        reply.notes += relayed_notes(extras) or map(Note.of, extras["notes"])  # an older server sends only the words
        if not reply.media:  # the files went whole, so the server counts those of ours that were not left out
            sent = [index for index, file in enumerate(request.attachments) if not file.selection.omitted]
            reply.media = [Shown(**shown | {"index": sent[shown["index"]]}) for shown in extras["media"]]
            extras = extras | {"boxes": [box | {"index": sent[box["index"]]} for box in extras.get("boxes", [])]}
        super().read_extras(extras, request, reply)


def _can_go_whole(request: Request) -> bool:
    """Frames are chosen here only where the API has no field for the choice, or the files are too large."""
    size = 0
    for file in request.attachments:
        if file.selection.omitted:
            continue
        if isinstance(file, DecodedFrames) or file.selection.time is not None or file.selection.track is not None:
            return False
        if file.frames and (request.generation.fps or not has_even_frames(file)):
            return False
        size += sum(path.stat().st_size for path in [frame.path for frame in file.frames] or [file.path])
    return size <= LARGEST_SENT_WHOLE


def _with_bounds(file: Attachment, generation: Generation) -> Attachment:
    """Puts a request's bounds on a file, where they give way to its own options as they do in the fitter."""
    own = file.sampling
    least_pixels = own.size[0] * own.size[1] if own.size else own.min_pixels
    sampling = replace(
        own,
        fps=own.fps or generation.fps,
        max_frames=own.max_frames or (generation.max_frames and max(generation.max_frames, own.min_frames or 0)),
        max_pixels=own.max_pixels or (generation.max_pixels and max(generation.max_pixels, least_pixels or 0)),
    )
    return replace(file, sampling=sampling)
