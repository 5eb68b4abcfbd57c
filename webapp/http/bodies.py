"""A request's JSON, refused quickly where parsing it would hold up everyone else."""

from starlette.requests import Request

from models import limits
from models.errors import UserError
from models.utils.units import MIB, format_size

LONGEST_EVENT = 8 * MIB
MOST_VALUES = 100_000  # the longest conversation that is allowed has a fifth of these


async def read(request: Request) -> bytes:
    """The body of one of the page's requests."""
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
