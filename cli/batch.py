"""`batch`: one question for each of many files, with the model loaded once."""

import argparse
import contextlib
from pathlib import Path

from cli import flags
from cli.terminal import err, follow_loading, print_json, print_notes, progress_bar
from models.conversation import Request, question
from models.errors import UserError, printable
from models.serving.manager import Manager
from models.settings import Settings
from models.tasks.batch.batch import BackendDownError, Batch
from models.tasks.batch.item import Item
from models.tasks.batch.question import each_file
from models.tasks.batch.results import BatchOptions, BatchSummary, Score

MOST_PROBLEMS_SHOWN = 20


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if not arguments.output:
        raise UserError("A batch needs a file for its rows. Give --output answers.jsonl or --output answers.csv.")
    each = each_file(*flags.selection(arguments))
    template = Request((question(arguments.prompt or "", [each]),), settings.generation, **flags.answer_form(arguments))
    if "" in arguments.inputs:  # as an unset shell variable leaves it. As a path it would be the working folder
        raise UserError("An input is empty. Give a folder, a file or a list.")
    inputs = [Path(name) for name in arguments.inputs]
    options = flags.own(arguments, BatchOptions)
    with Batch(inputs, template, settings, options) as batch, contextlib.ExitStack() as stack:
        summary = batch.summary
        if batch.has_questions and (preview := batch.preview):
            err.print(printable(preview))
        printed = _print_new_notes(summary, 0, arguments)
        manager = _load(batch, arguments, stack) if batch.needs_model() else None
        if manager:
            summary.notes += manager.notes
        batch.begin(manager)
        printed = _print_new_notes(summary, printed, arguments)
        try:
            _follow(batch, manager)
        except BackendDownError as error:
            summary.error = str(error)
            err.print(printable(f"shardchat: {error}"))
        except KeyboardInterrupt:
            err.print(printable(f"Stopped. The same command goes on from there. {_in_words(summary, options)}"))
            raise
    _print_new_notes(summary, printed, arguments)
    if arguments.json:
        print_json(summary.to_json())
    else:
        err.print(printable(_in_words(summary, options)))
    return int(bool(summary.failed or (summary.captions and summary.captions.failed)))


def _print_new_notes(summary: BatchSummary, printed: int, arguments: argparse.Namespace) -> int:
    """Returns how many notes there have been so far."""
    if not arguments.json:
        print_notes(summary.notes[printed:], arguments.verbose)
    return len(summary.notes)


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
    problems = 0

    def warn(item: Item, problem: str) -> None:
        nonlocal problems
        problems += 1
        if problems <= MOST_PROBLEMS_SHOWN:
            err.print(printable(f"{item.label}: {problem}"))

    with progress_bar() as show, contextlib.closing(batch.rows(manager, show, warn)) as rows:
        for _ in rows:
            pass
    if problems > MOST_PROBLEMS_SHOWN:
        err.print(f"And {problems - MOST_PROBLEMS_SHOWN:,} more.")


def _in_words(summary: BatchSummary, options: BatchOptions) -> str:
    counts = f"{summary.answered:,} answered"
    if summary.resumed:
        counts += f", {summary.resumed:,} answered earlier"
        if summary.model:
            counts += f" by {summary.model}"
    if summary.failed:
        counts += f", {summary.failed:,} failed"
    words = f"{'Pages' if options.each_page else 'Rows'}: {counts}. They are in {summary.output}."
    if captions := summary.captions:
        words += (
            f" Captions: {captions.written:,} written, {captions.kept:,} there already, {captions.failed:,} failed."
        )
    if summary.graded:
        words += f" Accuracy: {_score(summary)}."
    if summary.unreadable:
        words += f" Answers from which no choice can be read, and which count as wrong: {summary.unreadable:,}."
    if summary.ungraded:
        words += f" Rows that failed, and count as neither right nor wrong: {summary.ungraded:,}."
    if summary.partial:
        words += f" Rows for which pages were left out: {summary.partial:,}. --each-page reads every page."
    groups = [f"  {options.group_by} {name or '(none)'}: {_score(score)}" for name, score in summary.groups.items()]
    return "\n".join([words, *groups])


def _score(score: Score) -> str:
    low, high = score.wilson_interval() or (0, 1)
    return f"{score.accuracy:.1%} ({score.correct:,} of {score.graded:,}), 95% interval {low:.1%} to {high:.1%}"
