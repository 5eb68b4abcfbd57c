"""`plan`: where a model would go, or which models would fit, as a table or as JSON."""

import argparse

from rich import box
from rich.table import Table

from cli.terminal import err, out, print_json, print_notes
from models.errors import UserError
from models.hardware import gpus
from models.hardware.cards import Card, label
from models.notes import Note
from models.placement.plan import Plan
from models.process import lasting_imports
from models.settings import Settings
from models.utils.units import format_size


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    cards = gpus.cards_to_plan_for(settings, arguments.cards)
    if arguments.suggest:
        return _suggest(settings, cards, arguments.json)
    with lasting_imports():
        from models.planning import make_plan  # imports torch, which a mistake above need not wait for

    _, plan = make_plan(settings, cards)
    if arguments.json:
        print_json(plan.summary().to_json())
    else:
        show(plan, arguments.verbose)
    if not plan.fits:
        raise UserError(plan.refusal)
    return 0


def _suggest(settings: Settings, cards: list[Card], as_json: bool) -> int:
    with err.status("Planning each listed model"):
        with lasting_imports():
            from models.suggestions import suggest

        found = suggest(settings, cards)
    if as_json:
        print_json(found.to_json())
    if not found.suggestions:
        raise UserError(found.notes[0])
    if not as_json:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0, show_edge=False)
        table.add_column("Model", overflow="fold")
        table.add_column("Precision", no_wrap=True)
        for heading in ("Context", "Frames", "Tok/s"):
            table.add_column(heading, justify="right", no_wrap=True)
        for one in found.suggestions:
            speed = f"{one.tokens_per_second:.0f}" if one.tokens_per_second else "?"
            table.add_row(one.model, one.precision, f"{one.context:,}", str(one.frames), speed)
        out.print(table)
        advice = f"Give one to --model, with the same flags: `--model {found.suggestions[0].model}`."
        print_notes([*found.notes, Note.of(advice)], verbose=True, console=out)
    return 0


def show(plan: Plan, verbose: bool) -> None:
    out.print(
        f"{plan.model}: {plan.dtype}, quantization {plan.quantize}, {plan.attention}, {plan.shape.context:,} tokens",
        style="bold",
        soft_wrap=True,
    )
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("Card", no_wrap=True)
    table.add_column("Holds")
    for heading in ("Free", "Weights", "KV cache", "Working", "Left"):
        table.add_column(heading, justify="right", no_wrap=True)
    for share in plan.shares:
        sizes = (share.card.free, share.weights, share.kv_cache, share.working, share.room + share.reserve)
        row = (label(share.card.gpu), ", ".join(share.holds) or "nothing", *map(format_size, sizes))
        table.add_row(*row, style=None if share.fits else "red")
    out.print(table)
    if plan.tokens_per_second:
        out.print(f"About {plan.tokens_per_second:.0f} tokens a second for one user. That is an estimate.")
    reserve = f"Of what is left, {format_size(plan.shares[0].reserve)} on each card is the reserve."
    print_notes([Note.of(reserve), *plan.notes], verbose, out)
    for number, command in enumerate(plan.commands * plan.fits, start=1):
        out.print(f"\n# Machine {number}\n{command}" if len(plan.commands) > 1 else f"\n{command}", soft_wrap=True)
