"""`batch`: one question for each of many files, with the model loaded once."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

from cli import flags
from cli.terminal import err, follow_loading, print_json, print_notes, progress_bar
from models.conversation import Request, question
from models.errors import UserError, printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.batch.question import each_file
from models.tasks.batch.runner import BackendDownError, Batch, BatchOptions

MOST_PROBLEMS_SHOWN = 20


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if not arguments.output:
        raise UserError("A batch needs a file for its rows. Give --output answers.jsonl or --output answers.csv.")
    each = each_file(*flags.selection(arguments))
    template = Request((question(arguments.prompt or "", [each]),), settings.generation, **flags.answer_form(arguments))
    if "" in arguments.inputs:  # as an unset shell variable leaves it. As a path it would be the working folder
        raise UserError("An input is empty. Give a folder, a file or a list.")
    *inputs, output = (Path(os.path.expanduser(name)) for name in [*arguments.inputs, arguments.output])
    stopped = ""
    batch = Batch(
        inputs, template, settings, BatchOptions(output, arguments.captions, arguments.overwrite, arguments.each_page)
    )
    with batch, contextlib.ExitStack() as stack:
        notes = list(batch.notes)
        if not arguments.json:
            print_notes(notes, arguments.verbose)
        manager = _load(batch, arguments, stack) if batch.needs_model() else None
        later = [*(manager.notes if manager else []), *batch.begin(manager)]
        notes += later
        if not arguments.json:
            print_notes(later, arguments.verbose)
        told = len(batch.notes)
        try:
            _follow(batch, manager)
        except BackendDownError as error:
            err.print(printable(f"shardchat: {(stopped := str(error))}"))
        except KeyboardInterrupt:
            err.print(printable(f"Stopped. {_in_words(batch)} The same command goes on from there."))
            raise
    notes += batch.notes[told:]
    if arguments.json:
        print_json(_summary(batch) | {"notes": notes} | ({"error": stopped} if stopped else {}))
    else:
        print_notes(batch.notes[told:], arguments.verbose)
        err.print(printable(_in_words(batch)))
    return int(bool(batch.counts["failed"] or (batch.captions and batch.captions.failed)))


def _load(batch: Batch, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> Manager | None:
    """A finished batch does without a model that cannot be had."""
    manager = Manager(batch.settings, cache=flags.cache(arguments))
    stack.callback(manager.close)
    manager.check(batch.template)
    try:
        follow_loading(manager, manager.apply(batch.settings))
    except UserError:
        if batch.has_questions:
            raise
        return None
    return manager


def _follow(batch: Batch, manager: Manager | None) -> None:
    count = 0
    with progress_bar() as show, contextlib.closing(batch.run(manager, show)) as rows:
        for _, item, row, notes in rows:
            for problem in [row["error"]] if row.get("error") else notes:
                if (count := count + 1) <= MOST_PROBLEMS_SHOWN:
                    err.print(printable(f"{item.label}: {problem}"))
    if count > MOST_PROBLEMS_SHOWN:
        err.print(f"And {count - MOST_PROBLEMS_SHOWN:,} more.")


def _summary(batch: Batch) -> dict[str, Any]:
    assert batch.output and batch.options.output
    captions, counts = batch.captions, batch.counts
    return {
        "output": os.path.realpath(batch.options.output),
        "model": batch.output.asked.get("model"),
        "files": batch.total,
        "answered": counts["answered"],
        "resumed": batch.resumed,
        "failed": counts["failed"],
        "partial": counts["partial"],
        "graded": counts["graded"],
        "correct": counts["correct"],
        "accuracy": counts["correct"] / counts["graded"] if counts["graded"] else None,
        "captions": captions and {"written": captions.written, "kept": captions.kept, "failed": captions.failed},
    }


def _in_words(batch: Batch) -> str:
    summary = _summary(batch)
    by = f" by {summary['model']}" if summary["model"] else ""
    counts = [f"{summary['answered']:,} answered"]
    counts += [f"{summary['resumed']:,} answered earlier{by}"] if summary["resumed"] else []
    counts += [f"{summary['failed']:,} failed"] if summary["failed"] else []
    words = f"{'Pages' if batch.options.each_page else 'Rows'}: {', '.join(counts)}. They are in {summary['output']}."
    if captions := summary["captions"]:
        words += " Captions: {written:,} written, {kept:,} there already, {failed:,} failed.".format(**captions)
    if summary["graded"]:
        words += " Accuracy: {accuracy:.1%} ({correct:,} of {graded:,}).".format(**summary)
    if batch.counts["ungraded"]:
        words += f" Rows that failed, and count as neither right nor wrong: {batch.counts['ungraded']:,}."
    if summary["partial"]:
        words += f" Rows for which pages were left out: {summary['partial']:,}. --each-page reads every page."
    return words
