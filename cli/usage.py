"""`usage`: tokens and card time by user and day."""

import argparse
from dataclasses import asdict

from rich.table import Column, Table

from cli import flags
from cli.terminal import err, out, print_json
from models.errors import printable
from models.settings import Settings
from webapp.auth import usage
from webapp.auth.database import Database


def run(arguments: argparse.Namespace, _: Settings) -> int:
    rows = usage.rows(Database(folder := flags.data_folder(arguments)))
    if arguments.json:
        print_json({"rows": [*map(asdict, rows)]})
    elif not rows:
        err.print(f"{folder} has recorded no usage.")
    else:
        figures = [
            Column(name, justify="right") for name in ("Requests", "Prompt tokens", "Answer tokens", "Card seconds")
        ]
        table = Table(Column("Day", no_wrap=True), Column("User", overflow="fold"), *figures, box=None, pad_edge=False)
        for row in rows:
            counts = [f"{count:,}" for count in (row.requests, row.prompt_tokens, row.completion_tokens)]
            table.add_row(row.day, printable(row.user), *counts, f"{row.seconds:,.1f}")
        out.print(table)
    return 0
