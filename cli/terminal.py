"""What the commands share when they talk to a terminal."""

import json
import sys
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any

from rich.console import Console

from models.conversation import Progress
from models.errors import printable
from models.notes import is_routine
from models.serving.manager import Manager

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


def print_json(value: dict[str, Any]) -> None:
    json.dump(value, sys.stdout, indent=2)
    print()


def print_notes(notes: Iterable[str], verbose: bool, console: Console = err) -> None:
    for note in notes:
        if verbose or not is_routine(note):
            console.print(printable(f"Note: {note}"), style="dim", soft_wrap=True)


def follow_loading(manager: Manager, loading: Future[None]) -> None:
    with err.status(Progress("start").text) as status:
        while not wait([loading], timeout=0.1).done:
            status.update(manager.progress.text)
    loading.result()
