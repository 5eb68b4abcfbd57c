"""What many routes' responses share: errors in OpenAI's shape, and the names of downloads."""

import re
from typing import Any
from urllib.parse import quote

from starlette.responses import JSONResponse

from models.errors import UserError
from models.notes import Note, Terms

STATUS = {"forbidden": 403, "model_not_found": 404, "not_found": 404, "too_large": 413, "busy": 429, "unavailable": 503}
# The options that a request or one of its parts can set, with the field that does so.
SAME_NAME = "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty seed sampling speech"
OF_A_PART = "pages crop fps max_frames max_pixels"
FIELDS = {name: name for name in f"{SAME_NAME} {OF_A_PART}".split()} | {"max_new_tokens": "max_tokens"}
SERVED = ["POST /v1/chat/completions", "POST /v1/responses", "GET /v1/models", "POST, GET and DELETE /v1/files"]
SERVED += ["GET /health", "GET /ready", "GET /metrics", "MCP at /gradio_api/mcp/", "and the page at /"]
LONGEST_STEM = 200  # bytes; file systems allow 255 for the whole name


def as_chat_field(name: str, value: str) -> str | None:
    if name not in FIELDS:
        return None
    return f'`"{FIELDS[name]}": "{value}"`' if value else f"`{FIELDS[name]}`"


def as_responses_field(name: str, value: str) -> str | None:
    return "`max_output_tokens`" if name == "max_new_tokens" else as_chat_field(name, value)


def in_api(text: str, terms: Terms = as_chat_field) -> str:
    return Note.of(text).worded(terms)


def error_body(status: int, message: str, code: str) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 503: "server_error"}
    text = message.encode(errors="replace").decode()
    return {"error": {"message": text, "type": kinds.get(status, "invalid_request_error"), "param": None, "code": code}}


def error_response(status: int, message: str, code: str) -> JSONResponse:
    return JSONResponse(error_body(status, message, code), status)


def no_such_route(status: int = 404) -> JSONResponse:
    problem = "There is no such route." if status == 404 else "That route takes another method."
    return error_response(status, f"{problem} These are served: {', '.join(SERVED)}.", "not_found")


def refusal(error: UserError, terms: Terms = as_chat_field) -> JSONResponse:
    return error_response(STATUS.get(error.code, 400), error.text.worded(terms), error.code)


def download_headers(name: str) -> dict[str, str]:
    """Gives the header that names a download. A client that knows only ASCII gets the plain form."""
    name = re.sub(r"[\x00-\x1f\x7f-\x9f/\\\ud800-\udfff]", "_", name).strip() or "file"
    plain = re.sub(r"[^A-Za-z0-9 ._()-]", "_", name)
    return {"content-disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"}


def download_name(original: str, details: list[str], ending: str) -> str:
    """Names a part of a file: `door_0m12.4s.jpg` for a frame of `door.mp4`."""
    stem = re.sub(r"(?<=.)\.\w{1,5}$", "", original).encode(errors="replace")[:LONGEST_STEM].decode(errors="ignore")
    return "_".join([stem, *details]) + ending


def time_in_name(seconds: float) -> str:
    """Writes a time without colons, which Windows does not allow in a name."""
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    rest = f"{hundredths / 100:05.2f}".rstrip("0").rstrip(".") + "s"
    return f"{minutes // 60}h{minutes % 60:02d}m{rest}" if minutes >= 60 else f"{minutes}m{rest}"
