"""`keys`: an account's API keys."""

import argparse
import sys

from cli import flags
from cli.terminal import print_json
from models.settings import Settings
from webapp.auth.accounts import Accounts
from webapp.auth.database import Database


def run(arguments: argparse.Namespace, _: Settings) -> int:
    accounts, name = Accounts(Database(flags.data_folder(arguments))), arguments.name
    accounts.owner(name)  # so that a mistyped --data-dir is refused before anything is made there
    if arguments.action == "add":
        key = accounts.add_key(name)
        print_json({"key": key}) if arguments.json else print(key)
    else:
        count = accounts.revoke_keys(name)
        print_json({"revoked": count}) if arguments.json else print(
            f"Keys of {name} revoked: {count}.", file=sys.stderr
        )
    return 0
