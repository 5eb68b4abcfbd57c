"""Who is asking, and what they may do."""

import base64
import binascii
import contextlib
import hashlib
import hmac
import ipaddress
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from starlette.requests import HTTPConnection

from models.conversation import Sender
from models.errors import UserError
from models.notes import Text
from models.settings import Serving
from webapp.auth.accounts import KEY, Account, Roster, read_roster
from webapp.auth.database import CachedRead, Database
from webapp.auth.passwords import Throttle, Verifier
from webapp.auth.sessions import Sessions, read_sessions, session_id
from webapp.http import logs
from webapp.http.middleware import SENDER, new_request_id

COOKIE = "shardchat_browser"  # which the servers of one host share, since each keeps the value that it finds
SESSION_COOKIE = "shardchat_session"  # how the name of each server's own begins. Earlier releases gave it no ending
BROWSER = "browser:"  # how the owner begins that a cookie stands for
NOBODY = "nobody"  # a client that keeps no cookie; nothing is saved for it
ANONYMOUS = "(anonymous)"  # no account's name has brackets
PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
log = logging.getLogger("shardchat")


@dataclass(frozen=True)
class Login:
    """Whom a credential stands for."""

    name: str
    owner: str  # empty for an --api-key, which is nobody's in particular
    credential: str  # a hash, or a flag's value. When it changes or goes, the sessions that rest on it end


@dataclass(frozen=True)
class Visitor:
    owner: str  # whose conversations: an account, a user of --auth, or else a browser
    sender: Sender
    is_operator: bool  # and may change the settings
    oversees: bool  # may use the operator's view, which --lock-settings leaves to operators

    @property
    def tag(self) -> str:
        """By the tag a tab can tell that someone else has signed in. It is empty on an open server."""
        return "" if self.sender.name == ANONYMOUS else _tag(f"{self.sender.name} {self.sender.user}")


class Access:
    def __init__(self, serving: Serving, folder: Path) -> None:
        """Accounts are those of --data-dir. Sessions go to `folder`, which is another with --no-history."""
        self.serving = serving
        self.roster = CachedRead(Database(serving.data_dir), read_roster)
        self.sessions = Sessions(Database(folder, lambda: self.roster.value.closed and not serving.no_history))
        self._sessions = CachedRead(self.sessions.database, read_sessions)
        self._verifier, self._throttle = Verifier(), Throttle()
        self._users = [Login(name := pair.partition(":")[0], auth_owner(name), pair) for pair in serving.auth]
        self._keys = [Login(f"(key-{number})", "", key) for number, key in enumerate(serving.api_key, start=1)]
        roster = self.roster.value
        known = {*roster.accounts, *(one.name for one in roster.removed), *(one.name for one in self._users)}
        if unknown := set(serving.operator) - known:
            raise UserError(
                "Bad value for {@operator}: '{name}' is not a user of {@auth}, nor an account made with `users add`.",
                name=min(unknown),
            )

    @property
    def is_closed(self) -> bool:
        return bool(self._users or self._keys or self.roster.value.closed)

    async def identify(self, request: HTTPConnection, request_id: str) -> Visitor | None:
        """Returns None if a credential is needed and the request has none that is right.

        Once a browser has signed out, the password that it may still send by itself no longer counts.
        """
        roster = await self.roster.get()
        if not self.is_closed:
            return self._visitor(request, request_id, Login(ANONYMOUS, "", ""))
        name, secret = _credential(request.headers.get("authorization", ""))
        is_bearer, login = name is None and bool(secret), None
        for token in [] if is_bearer else self.session_tokens(request):
            login = login or await self._resume(token, roster)
        if login is None and (is_bearer or not self.uses_form(request)):
            login = await self.log_in(request, request_id, name, secret)
        return self._visitor(request, request_id, login) if login else None

    def session_cookie(self, request: HTTPConnection) -> str:
        """Names the cookie by the address in the browser, which sends a host's cookies to all its ports and paths."""
        return f"{SESSION_COOKIE}_{_tag(request.headers.get('host', '') + self.serving.root_path)[:8]}"

    def session_tokens(self, request: HTTPConnection) -> list[str]:
        """The tokens that may be this server's. One under another name is from before its address changed."""
        if own := request.cookies.get(self.session_cookie(request)):
            return [own]
        return [token for name, token in request.cookies.items() if name.startswith(SESSION_COOKIE)]

    def uses_form(self, request: HTTPConnection) -> bool:
        """Whether the browser has signed in or out here, after which only a session counts."""
        return self.session_cookie(request) in request.cookies or SESSION_COOKIE in request.cookies

    async def log_in(self, request: HTTPConnection, request_id: str, name: str | None, secret: str) -> Login | None:
        """A key serves as a bearer token, which has no `name`, or as the password of any name."""
        if not secret:
            return None
        roster, login = self.roster.value, None
        try:
            login = await self._by_key(secret, roster, _source(request), is_bearer=name is None)
            if name is not None and login is None:
                is_known = name in roster.accounts or any(one.name == name for one in self._users)
                login = await self._throttle.attempt(
                    name if is_known else "", _source(request), lambda: self._by_password(name, secret, roster)
                )
            elif login and not login.owner:  # a user of --auth may have the key for a password
                login = self._by_flag(name or "", secret) or login
        finally:
            if login is None:
                who = logs.about(Sender(name or "", "", request_id))
                log.warning("login failed %s address=%s", who, logs.quoted(address_of(request)))
        return login

    async def _by_key(self, secret: str, roster: Roster, source: str, is_bearer: bool) -> Login | None:
        """A key that is known to be right never waits. Wrong ones are slowed by the key that they resemble, if any."""
        parts = KEY.fullmatch(secret)
        key = roster.keys.get(parts[1]) if parts else None

        async def check() -> Login | None:
            return _login(key.account, key.hash) if key and await self._verifier.verify(key.hash, secret) else None

        if key and self._verifier.is_known(key.hash, secret):
            return await check()
        if (login := next((one for one in self._keys if _same(secret, one.credential)), None)) or not (
            key or is_bearer
        ):
            return login
        return await self._throttle.attempt(f"(key {parts[1] if parts and key else ''})", source, check)

    def _by_flag(self, name: str, password: str) -> Login | None:
        return next((one for one in self._users if _same(f"{name}:{password}", one.credential)), None)

    async def _by_password(self, name: str, password: str, roster: Roster) -> Login | None:
        account = roster.accounts.get(name)
        if account and account.password and await self._verifier.verify(account.password, password):
            return _login(account, account.password)
        return self._by_flag(name, password)

    async def _resume(self, token: str, roster: Roster) -> Login | None:
        if (session := (await self._sessions.get()).get(session_id(token))) is None:
            return None
        logins = [*self._users, *self._keys, *(_login(key.account, key.hash) for key in roster.keys.values())]
        logins += [_login(account, account.password or "") for account in roster.accounts.values()]
        return next(
            (one for one in logins if one.name == session.name and session.rests_on(token, one.credential)), None
        )

    def _visitor(self, request: HTTPConnection, request_id: str, login: Login) -> Visitor:
        serving = self.serving
        entitled, owner = self._is_operator(request, login), login.owner or browser_owner(request)
        is_key = any(key.hash == login.credential for key in self.roster.value.keys.values())
        is_account = login.owner and login not in self._users
        credential = ("key " if is_key else "password ") + _tag(login.credential) if is_account else ""
        sender = Sender(login.name, owner or f"{login.name} {address_of(request)}", request_id, credential=credential)
        return Visitor(owner or NOBODY, sender, entitled and not serving.lock_settings, entitled)

    def _is_operator(self, request: HTTPConnection, login: Login) -> bool:
        """Where there are several people, loopback is not enough: whoever comes through `ssh -L` is on it."""
        if self.serving.operator:
            return login.name in self.serving.operator
        if (roster := self.roster.value).closed:
            return bool(roster.operator and roster.operator.owner == login.owner)
        return _is_local(request, self.serving) and self._users[:1] in ([], [login])

    def sender(self, owner: str, scope: str) -> Sender:
        """Gives the sender of the request at hand. A scan that resumes by itself has none, so it goes by its owner."""
        if (sender := SENDER.get()) and sender.user:
            return replace(sender, scope=scope)
        names = {one.owner: one.name for one in (*self.roster.value.accounts.values(), *self.roster.value.removed)}
        name = names.get(owner) or (owner.removeprefix("user:") if owner.startswith("user:") else ANONYMOUS)
        return Sender(name, owner, new_request_id(), scope)

    @property
    def removed(self) -> set[str]:
        """The owners whose accounts have been removed."""
        return {one.owner for one in self.roster.value.removed} - {one.owner for one in self._users}

    def refusal_of(self, sender: Sender) -> str:
        """Why work that has begun may not go on. A new password leaves the answers and scans of the page alone."""
        if sender.user in self.removed:
            return Text("The account has been removed.")
        roster, (kind, _, tag) = self.roster.value, sender.credential.partition(" ")
        if kind == "key" and tag not in {_tag(key.hash) for key in roster.keys.values()}:
            return Text("The key has been revoked.")
        passwords = (_tag(account.password or "") for account in roster.accounts.values())
        if kind == "password" and not sender.scope and tag not in passwords:
            return Text("The password has been changed.")
        return ""


def _tag(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def auth_owner(name: str) -> str:
    return f"user:{name}"


def _login(account: Account, hashed: str) -> Login:
    return Login(account.name, account.owner, hashed)


def browser_owner(request: HTTPConnection) -> str:
    cookie = request.cookies.get(COOKIE, "")
    return BROWSER + cookie if re.fullmatch("[0-9a-f]{32}", cookie) else ""


def address_of(request: HTTPConnection) -> str:
    """Behind a proxy on this machine, the address that the proxy saw."""
    peer = request.client.host if request.client else ""
    forwarded = request.headers.get("x-forwarded-for", "").rpartition(",")[2].strip()
    return forwarded if forwarded and is_loopback(peer) else peer


def _source(request: HTTPConnection) -> str:
    return browser_owner(request) or address_of(request)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address((host or "").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _is_local(request: HTTPConnection, serving: Serving) -> bool:
    """A proxy or a tunnel also connects from loopback, and so does a page elsewhere whose name resolves to it."""
    is_direct = not serving.share and not is_relayed(request)
    return is_direct and is_loopback(request.client and request.client.host) and is_loopback(request.url.hostname)


def is_relayed(request: HTTPConnection) -> bool:
    return any(header in request.headers for header in PROXY_HEADERS)


def _credential(header: str) -> tuple[str | None, str]:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(binascii.Error, ValueError):
            user, _, password = base64.b64decode(value).decode().partition(":")
            return user, password
    return None, value.strip() if scheme.lower() == "bearer" else ""


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())
