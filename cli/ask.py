"""`ask`: load, stream one answer, and leave."""

import argparse
import contextlib
import sys
from pathlib import Path

from cli import flags
from cli.terminal import err, follow_loading, print_json, print_notes
from models import limits
from models.conversation import Attachment, Delta, Progress, Request, question
from models.errors import UserError, printable
from models.results import Reply
from models.serving.manager import Manager
from models.serving.prepare import by_opening, prepare, with_times
from models.settings import Settings
from models.tasks.pace import StagePaces


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    paths = [Path(name).expanduser().absolute() for name in arguments.attach]
    files = [Attachment(path, path.name) for path in paths]
    asked = question(_prompt(arguments.prompt), files)
    request = Request((asked,), settings.generation, **flags.answer_form(arguments))
    with contextlib.closing(Manager(settings, cache=flags.cache(arguments))) as manager:
        loading = manager.apply(settings)
        manager.check(request)  # and the files are opened while the model loads, so that a wrong one is found at once
        prepared = prepare(request, by_opening(manager.loader), *flags.selection(arguments), reports_times=True)
        follow_loading(manager, loading)
        notes = list(manager.backend.notes) if manager.backend else []
        if not arguments.json:
            print_notes(notes, arguments.verbose)
        reply = _stream(manager, prepared.request, quiet=arguments.json)
    if arguments.json:
        print_json(with_times(reply.with_model_notes(notes), prepared.recordings).to_json())
    else:
        print(flush=True)
        print_notes(reply.notes, arguments.verbose)
    return 0


def _prompt(argument: str) -> str:
    if argument != "-":
        return argument
    try:
        text = sys.stdin.buffer.read(4 * limits.TEXT_CHARACTERS + 8).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError("Standard input is not UTF-8 text, or is too long. Save the question as UTF-8.") from None
    if "\0" in text:
        raise UserError("Standard input is not UTF-8 text: it holds NUL bytes. Save the question as UTF-8.")
    return text.replace("\r\n", "\n").rstrip("\n")


def _stream(manager: Manager, request: Request, quiet: bool) -> Reply:
    """Standard output gets the answer alone. Reasoning goes to standard error."""
    was_reasoning = False
    paces = StagePaces()
    with err.status("") as status:
        for event in manager.submit(request):
            if isinstance(event, Progress):
                status.update(paces.at(event).text)
            elif isinstance(event, Delta) and not quiet:
                status.stop()
                if event.retracts:  # it has been printed, so the answer gets a paragraph of its own
                    print("\n", flush=True)
                    continue
                if event.is_reasoning:
                    err.print(("" if was_reasoning else "Thinking: ") + printable(event.text), style="dim", end="")
                else:
                    if was_reasoning:
                        err.print("\n")
                    print(printable(event.text), end="", flush=True)
                was_reasoning = event.is_reasoning
    if was_reasoning:
        err.print()
    assert isinstance(event, Reply)
    return event
