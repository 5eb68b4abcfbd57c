"""`users`, `keys` and `usage`: the accounts of a data folder, which may be being served meanwhile."""

import argparse
import getpass
import sys
from dataclasses import asdict
from datetime import date
from pathlib import Path

from rich.table import Column, Table

from cli import flags
from cli.terminal import err, out, print_json
from models.errors import UserError, printable
from models.settings import Settings
from webapp.auth import usage, user_data
from webapp.auth.access import auth_owner
from webapp.auth.accounts import Accounts, record_closed
from webapp.auth.database import Database

LONGEST_PASSWORD = 1024


def run(arguments: argparse.Namespace, _: Settings) -> int:
    command = {"users": _users, "keys": _keys, "usage": _usage}[arguments.command]
    command(arguments, flags.data_folder(arguments))
    return 0


def _users(arguments: argparse.Namespace, folder: Path) -> None:
    action = arguments.action
    name = arguments.name
    accounts = Accounts(Database(folder))
    if action in ("list", "open") and name is not None:
        raise UserError(f"`users {action}` takes no name.")
    if action not in ("list", "open") and name is None:
        raise UserError(f"Name the account: `users {action} NAME`.")
    if arguments.purge and action != "remove":
        raise UserError("--purge belongs to `users remove`.")
    said = ""
    match action:
        case "add":
            said = _add(accounts, folder, name)
        case "passwd":
            accounts.owner(name)
            accounts.set_password(name, _read_password())
            said = f"{name} has a new password, and is signed out everywhere. Any keys still work."
        case "remove":
            said = _remove(accounts, folder, name, arguments.purge)
        case "claim":
            owner, owners = accounts.owner(name), user_data.of_browsers(folder)
            user_data.hand_over(folder, owners, owner)
            said = f"Conversations that {name} now has from browsers: {len(owners)}."
        case "open":
            accounts.reopen()
            record_closed(folder, False)
            said = "The server is open to all again, unless --auth or --api-key closes it."
    if said:
        print(said, file=sys.stderr)
    if arguments.json or action == "list":
        _list(accounts, arguments.json)


def _add(accounts: Accounts, folder: Path, name: str) -> str:
    accounts.check_new(name)
    earlier, was_closed = auth_owner(name), accounts.roster().closed
    owner = accounts.add(name, _read_password(), earlier if user_data.exist(folder, earlier) else None)
    record_closed(folder, True)
    said = f"Added {name} to {folder}."
    if (operator := accounts.roster().operator) and operator.owner == owner:
        said += f" As the first account, {name} is the operator, unless the server's --operator names others."
    if owner == earlier:
        said += " The account has the conversations and settings of the --auth user of that name."
    if not was_closed:
        said += " The server is now closed to all without an account."
    if owners := user_data.of_browsers(folder):
        said += (
            f" Conversations that browsers made while it was open, and that no account sees: {len(owners)}. "
            f"`shardchat users claim {name}` gives them all to {name}."
        )
    return said


def _remove(accounts: Accounts, folder: Path, name: str, purge: bool) -> str:
    """--purge also reaches accounts of that name that were removed earlier."""
    roster = accounts.roster()
    was_operator = roster.operator and roster.operator.name == name
    if name in roster.accounts or not (purge and any(one.name == name for one in roster.removed)):
        accounts.remove(name)
    roster = accounts.roster()
    said = f"Removed {name}. The conversations stay on the disk, shown to nobody; --purge deletes them."
    if purge:
        count = sum(user_data.delete(folder, one.owner) for one in roster.removed if one.name == name)
        said = f"Removed {name}, with all files and settings. Conversations deleted: {count}."
    if was_operator and roster.accounts:
        said += " That was the first account, so name the server's operators with --operator."
    if roster.closed and not roster.accounts:
        said += " No account is left, and the server stays closed. `users open` opens it to all."
    return said


def _list(accounts: Accounts, as_json: bool) -> None:
    roster = accounts.roster()
    rows = [
        {
            "name": name,
            "added": date.fromtimestamp(account.created).isoformat(),
            "keys": sum(key.account == account for key in roster.keys.values()),
        }
        for name, account in roster.accounts.items()
    ]
    if as_json:
        return print_json({"users": rows})
    width = max(map(len, roster.accounts), default=0)
    for row in rows:
        print(f"{row['name']:{width}}  added {row['added']}  keys: {row['keys']}")
    if not rows:
        print(f"{accounts.database.path.parent} has no accounts.", file=sys.stderr)
    return None


def _read_password() -> str:
    try:
        if not sys.stdin.isatty():
            password = sys.stdin.buffer.readline(8 * LONGEST_PASSWORD).decode("utf-8-sig").rstrip("\r\n")
        elif (password := getpass.getpass("Password: ")) != getpass.getpass("The same again: "):
            raise UserError("The two passwords differ. Try again.")
    except EOFError:
        password = ""
    except UnicodeError:
        raise UserError("The password is not UTF-8 text.") from None
    if not password.strip():
        raise UserError("The password is empty. Type it in the terminal, or give it on standard input.")
    if len(password) > LONGEST_PASSWORD:
        raise UserError(f"The password is longer than {LONGEST_PASSWORD} characters.")
    return password


def _keys(arguments: argparse.Namespace, folder: Path) -> None:
    accounts = Accounts(Database(folder))
    name = arguments.name
    accounts.owner(name)  # so that a mistyped --data-dir is refused before anything is made there
    if arguments.action == "add":
        key = accounts.add_key(name)
        if arguments.json:
            print_json({"key": key})
        else:
            print(key)
    else:
        count = accounts.revoke_keys(name)
        if arguments.json:
            print_json({"revoked": count})
        else:
            print(f"Keys of {name} revoked: {count}.", file=sys.stderr)


def _usage(arguments: argparse.Namespace, folder: Path) -> None:
    rows = usage.rows(Database(folder))
    if arguments.json:
        print_json({"rows": [*map(asdict, rows)]})
    elif not rows:
        err.print(f"{folder} has recorded no usage.")
    else:
        figures = [
            Column(name, justify="right") for name in ("Requests", "Prompt tokens", "Answer tokens", "Card seconds")
        ]
        has_models = len({row.model for row in rows}) > 1
        if has_models:
            figures.append(Column("Model", overflow="fold"))
        table = Table(Column("Day", no_wrap=True), Column("User", overflow="fold"), *figures, box=None, pad_edge=False)
        users, everyone = usage.totals(rows)
        for row in (*rows, *users, everyone):
            counts = [f"{count:,}" for count in (row.requests, row.prompt_tokens, row.completion_tokens)]
            cells = [row.day or "Total", printable(row.user) or "(everyone)", *counts, f"{row.seconds:,.1f}"]
            table.add_row(*cells, *([printable(row.model)] if has_models else []))
        out.print(table)
