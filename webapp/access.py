"""Who is asking, and what they may do."""

import base64
import binascii
import contextlib
import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.requests import HTTPConnection

from models.settings import Serving

COOKIE = "shardchat_browser"
NOBODY = "nobody"  # a client that keeps no cookie; nothing is saved for it
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


@dataclass(frozen=True)
class Visitor:
    owner: str  # whose conversations: a user of --auth, or else a browser
    is_operator: bool


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address((host or "").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def identify(request: HTTPConnection, serving: Serving) -> Visitor | None:
    """None if a credential is needed and the request has none that is right."""
    user, secret = _credential(request.headers.get("authorization", ""))
    is_user = any(_same(f"{user}:{secret}", pair) for pair in serving.auth)
    has_key = serving.api_key is not None and _same(secret, serving.api_key)
    if (serving.auth or serving.api_key) and not (is_user or has_key):
        return None
    browser = request.cookies.get(COOKIE, "")
    owner = f"user:{user}" if is_user else f"browser:{browser}" if re.fullmatch("[0-9a-f]{32}", browser) else NOBODY
    entitled = (is_user and user in serving.operator) or _is_local(request, serving)
    return Visitor(owner, entitled and not serving.lock_settings)


def _is_local(request: HTTPConnection, serving: Serving) -> bool:
    """A proxy or a tunnel also connects from loopback, and so does a page elsewhere whose name resolves to it."""
    relayed = serving.share or any(header in request.headers for header in PROXY_HEADERS)
    return not relayed and is_loopback(request.client and request.client.host) and is_loopback(request.url.hostname)


def _credential(header: str) -> tuple[str, str]:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(binascii.Error, ValueError):
            user, _, password = base64.b64decode(value).decode().partition(":")
            return user, password
    return "", value.strip() if scheme.lower() == "bearer" else ""


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())
