"""Whether accounts have closed the server, recorded in shardchat.db too, so that losing people.db does not open it."""

from pathlib import Path

from models.errors import UserError
from webapp.auth.accounts import ACCOUNT, Roster
from webapp.auth.database import FILE
from webapp.store.history import DATABASE, History

ROW = "access"


def record(folder: Path, is_closed: bool) -> None:
    if (history := History(folder / DATABASE)).settings(ROW).get("closed") != is_closed:
        with history.change_settings(ROW) as saved:
            saved["closed"] = is_closed


def check(folder: Path, roster: Roster) -> None:
    """Where nothing is recorded, an account's conversations or settings show that there were accounts."""
    if roster.closed or not (folder / DATABASE).is_file():
        return
    history = History(folder / DATABASE)
    if history.settings(ROW).get("closed", not roster.removed and history.has_owners(ACCOUNT)):
        raise UserError(
            "Accounts have closed this server, but {path} is missing or has lost them, so it does not start. "
            "Restore that file from a backup, make new accounts with `users add`, or open the server to all with "
            "`users open`.",
            path=folder / FILE,
        )
