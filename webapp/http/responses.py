"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from models.errors import UserError

STATUS = {"forbidden": 403, "too_large": 413, "busy": 429, "unavailable": 503}


def error_body(status: int, message: str, code: str) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 503: "server_error"}
    text = message.encode(errors="replace").decode()
    return {"error": {"message": text, "type": kinds.get(status, "invalid_request_error"), "param": None, "code": code}}


def error_response(status: int, message: str, code: str) -> JSONResponse:
    return JSONResponse(error_body(status, message, code), status)


def refusal(error: UserError) -> JSONResponse:
    return error_response(STATUS.get(error.code, 400), str(error), error.code)
