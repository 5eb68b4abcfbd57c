"""Refuses a request's body where parsing it would hold up everyone else, or storing it would fill the disk."""

import shutil
from pathlib import Path

from starlette.requests import Request
from starlette.types import Message, Receive

from models import limits
from models.errors import UserError
from models.utils.units import MIB, format_size

LONGEST_EVENT = 8 * MIB
MOST_VALUES = 100_000  # the longest conversation that is allowed has a fifth of these
SPARE_BYTES, SPARE_SHARE = 512 * MIB, 0.05  # of the disk. The lesser is kept free, for conversations
STEP = MIB  # an API request below this passes, so that questions in text alone are still answered


async def read(request: Request) -> bytes:
    """Reads the body of one of the page's requests."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LONGEST_EVENT:
            raise UserError("The request is larger than {limit}.", "too_large", limit=format_size(LONGEST_EVENT))
    return bytes(body)


def check_values(body: bytes) -> None:
    """Counts without parsing. A parser holds the interpreter's lock, so a thread alone would not spare the others."""
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MOST_VALUES)
    outside_strings = b"".join(pieces[::2])
    if len(pieces) > 2 * MOST_VALUES or sum(map(outside_strings.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise too_many_values()


def too_many_values() -> UserError:
    return UserError(
        "The request holds over {limit:,} JSON values. The limit on a conversation's messages is {messages}.",
        limit=MOST_VALUES,
        messages=limits.MESSAGES,
    )


def guard_disk(request: Request, receive: Receive, folder: Path, is_upload: bool) -> Receive:
    """Checks the stated length now, and the disk again as the body comes: others may be uploading too."""
    if request.method != "POST" or not (is_upload or request.scope["path"].startswith("/v1/")):
        return receive
    is_base64 = "multipart" not in request.headers.get("content-type", "")
    stated, received, checked = int(request.headers.get("content-length", 0)), 0, 0

    def check() -> None:
        to_come = max(0, stated - received)
        _check_room(folder, to_come * 3 // 4 if is_base64 else to_come)

    async def checking() -> Message:
        nonlocal received, checked
        if received - checked >= STEP and received != stated:
            checked = received
            check()
        message = await receive()
        received = stated if not message.get("more_body") else received + len(message.get("body", b""))
        return message

    if is_upload or stated >= STEP:
        check()
    return checking


def _check_room(folder: Path, size: int) -> None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:  # writing will fail too, and say why
        return
    if size >= (room := max(0, usage.free - min(SPARE_BYTES, int(usage.total * SPARE_SHARE)))):
        raise UserError(
            "The upload would fill the server's disk, which has space for {room} more. "
            "Send a smaller file, or delete some conversations.",
            "too_large",
            room=format_size(room),
        )
