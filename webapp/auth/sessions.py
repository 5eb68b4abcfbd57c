"""Browsers that have signed in through the form. A session lasts only as long as the credential that began it."""

import hashlib
import hmac
import secrets
import sqlite3
import time
from dataclasses import dataclass

from webapp.auth.database import Database

SESSION_SECONDS = 30 * 86400


@dataclass(frozen=True)
class Session:
    name: str
    seal: str  # of the credential, made with the token. Only the browser has that, so the seal gives nothing away
    expires: float

    def rests_on(self, token: str, credential: str) -> bool:
        return time.time() < self.expires and hmac.compare_digest(self.seal, _seal(token, credential))


class Sessions:
    def __init__(self, database: Database) -> None:
        self.database = database

    def begin(self, name: str, credential: str) -> str:
        token, now = secrets.token_hex(32), time.time()
        with self.database.transaction() as db:
            db.execute("DELETE FROM sessions WHERE expires < ?", [now])
            row = (session_id(token), name, _seal(token, credential), now + SESSION_SECONDS)
            db.execute("INSERT INTO sessions VALUES (?, ?, ?, ?)", row)
        return token

    def end(self, token: str) -> None:
        with self.database.transaction() as db:
            db.execute("DELETE FROM sessions WHERE id = ?", [session_id(token)])


def read_sessions(db: sqlite3.Connection) -> dict[str, Session]:
    return {id_: Session(*rest) for id_, *rest in db.execute("SELECT * FROM sessions")}


def session_id(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _seal(token: str, credential: str) -> str:
    return hmac.new(token.encode(), credential.encode(), "sha256").hexdigest()
