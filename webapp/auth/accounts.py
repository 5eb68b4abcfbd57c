"""Accounts and their API keys. A removed account keeps its row, without a password, so that its owner is not reused."""

import re
import secrets
import sqlite3
import time
from dataclasses import dataclass
from pathlib import Path

from argon2 import PasswordHasher

from models.errors import UserError
from webapp.auth.database import FILE, Database
from webapp.store.history import DATABASE, History

HASHER = PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)  # Argon2id as OWASP advises it
ACCOUNT, OPERATOR = "account:", "operator:"  # how an account's owner begins, and the flag that names the operator's
NAME = re.compile(r"\w[\w.@+-]{0,63}")
KEY = re.compile(r"sk-([0-9a-f]{12})[0-9a-f]{40}")  # its id, by which its hash is found, and then its secret
ACCESS_ROW = "access"  # among the settings in shardchat.db


@dataclass(frozen=True)
class Account:
    owner: str  # of its conversations, files and settings
    name: str
    password: str | None  # the hash; None once the account is removed
    created: float


@dataclass(frozen=True)
class Key:
    account: Account
    hash: str


@dataclass(frozen=True)
class Roster:
    """All that is stored about accounts, at one moment."""

    accounts: dict[str, Account]  # by name
    removed: list[Account]
    keys: dict[str, Key]  # by id
    closed: bool  # since the first account was made
    operator: Account | None  # unless --operator names others: the account that was made when there was no other


class Accounts:
    def __init__(self, database: Database) -> None:
        self.database = database

    def roster(self) -> Roster:
        with self.database.transaction(writes=False) as db:
            return read_roster(db)

    def check_new(self, name: str) -> None:
        if not NAME.fullmatch(name):
            raise UserError("A name is up to 64 letters, digits and . @ + - _ and begins with a letter or a digit.")
        if name in self.roster().accounts:
            raise _taken(name)

    def add(self, name: str, password: str, earlier_owner: str | None = None) -> str:
        """Returns its owner. That is `earlier_owner`, a user of --auth, only if no account ever had this name."""
        self.check_new(name)
        hashed = HASHER.hash(password)
        with self.database.transaction() as db:
            namesakes = db.execute("SELECT password FROM accounts WHERE name = ?", [name]).fetchall()
            if any(is_active for (is_active,) in namesakes):
                raise _taken(name)
            owner = earlier_owner if earlier_owner and not namesakes else ACCOUNT + secrets.token_hex(16)
            if not read_roster(db).accounts:
                db.execute("DELETE FROM flags WHERE name GLOB ?", [f"{OPERATOR}*"])
                db.execute("INSERT INTO flags VALUES (?)", [OPERATOR + owner])
            db.execute("INSERT INTO accounts VALUES (?, ?, ?, ?)", [owner, name, hashed, time.time()])
            db.execute("REPLACE INTO flags VALUES ('closed')")
        return owner

    def owner(self, name: str) -> str:
        with self.database.transaction(writes=False) as db:
            return _owner(db, name)

    def set_password(self, name: str, password: str) -> None:
        hashed = HASHER.hash(password)
        with self.database.transaction() as db:
            db.execute("UPDATE accounts SET password = ? WHERE owner = ?", [hashed, _owner(db, name)])

    def remove(self, name: str) -> None:
        with self.database.transaction() as db:
            db.execute("DELETE FROM keys WHERE owner = ?", [owner := _owner(db, name)])
            db.execute("UPDATE accounts SET password = NULL WHERE owner = ?", [owner])

    def reopen(self) -> None:
        with self.database.transaction() as db:
            if db.execute("SELECT 1 FROM accounts WHERE password IS NOT NULL").fetchall():
                raise UserError("There are still accounts. Remove them first with `users remove`.")
            db.execute("DELETE FROM flags WHERE name = 'closed'")

    def add_key(self, name: str) -> str:
        id_ = secrets.token_hex(6)
        hashed = HASHER.hash(key := f"sk-{id_}{secrets.token_hex(20)}")
        with self.database.transaction() as db:
            db.execute("INSERT INTO keys VALUES (?, ?, ?)", [id_, _owner(db, name), hashed])
        return key

    def revoke_keys(self, name: str) -> int:
        with self.database.transaction() as db:
            return db.execute("DELETE FROM keys WHERE owner = ?", [_owner(db, name)]).rowcount


def read_roster(db: sqlite3.Connection) -> Roster:
    everyone = {row[0]: Account(*row) for row in db.execute("SELECT * FROM accounts ORDER BY name")}
    flags = {name for (name,) in db.execute("SELECT name FROM flags")}
    first = min(everyone.values(), key=lambda one: (OPERATOR + one.owner not in flags, one.created), default=None)
    return Roster(
        {one.name: one for one in everyone.values() if one.password},
        [one for one in everyone.values() if not one.password],
        {id_: Key(everyone[owner], hashed) for id_, owner, hashed in db.execute("SELECT * FROM keys")},
        "closed" in flags,
        first if first and first.password else None,
    )


def _taken(name: str) -> UserError:
    return UserError("The account '{name}' exists already. `users passwd` changes its password.", name=name)


def _owner(db: sqlite3.Connection, name: str) -> str:
    query = "SELECT owner FROM accounts WHERE name = ? AND password IS NOT NULL"
    for (owner,) in db.execute(query, [name]) if NAME.fullmatch(name) else ():
        return str(owner)
    raise UserError("There is no account '{name}'. `users list` shows those that there are.", name=name)


def record_closed(folder: Path, is_closed: bool) -> None:
    """Records in shardchat.db too whether the server is closed, so that losing people.db does not open it."""
    history = History(folder / DATABASE)
    if history.settings(ACCESS_ROW).get("closed") != is_closed:
        with history.change_settings(ACCESS_ROW) as saved:
            saved["closed"] = is_closed


def check_not_lost(folder: Path, roster: Roster) -> None:
    """Refuses a roster that has lost its accounts. Where nothing is recorded, their conversations show them."""
    if roster.closed or not (folder / DATABASE).is_file():
        return
    history = History(folder / DATABASE)
    if history.settings(ACCESS_ROW).get("closed", not roster.removed and history.has_owners(ACCOUNT)):
        raise UserError(
            "Accounts have closed this server, but {path} is missing or has lost them, so it does not start. "
            "Restore that file from a backup, make new accounts with `users add`, or open the server to all with "
            "`users open`.",
            path=folder / FILE,
        )
