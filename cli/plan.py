"""`plan`: where a model would go, or which models would fit, as a table or as JSON."""

import argparse

from rich import box
from rich.table import Table

from cli import flags
from cli.terminal import err, out, print_json, print_notes
from models.errors import UserError
from models.hardware import gpus
from models.hardware.cards import Card, label
from models.notes import Note
from models.placement.plan import Plan
from models.planning import preview
from models.process import lasting_imports
from models.results import Suggestion
from models.settings import Scenario, Settings
from models.suggestions import suggest
from models.utils.units import format_size, format_time

MERITS = {"quality": "the best", "speed": "the best that is quick", "length": "the one for the longest video"}


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    scenario = flags.own(arguments, Scenario)
    cards = gpus.cards_to_plan_for(settings, arguments.cards)
    if arguments.suggest:
        return _suggest(settings, cards, scenario, arguments.json)
    with lasting_imports():  # of torch, for a model that is not listed
        plan = preview(settings, cards, scenario)
    if arguments.json:
        print_json(plan.summary().to_json())
    else:
        show(plan, arguments.verbose)
    if not plan.fits:
        raise UserError(plan.refusal)
    return 0


def _suggest(settings: Settings, cards: list[Card], scenario: Scenario, as_json: bool) -> int:
    with err.status("Planning each listed model"), lasting_imports():
        found = suggest(settings, cards, scenario)
    if as_json:
        print_json(found.to_json())
    if not found.suggestions:
        raise UserError(found.notes[0])
    if not as_json:
        for one in found.suggestions:
            _show_suggestion(one)
        print_notes(found.notes, verbose=True, console=out)
    return 0


def _show_suggestion(one: Suggestion) -> None:
    heading = f"{one.model} in {one.precision}"
    if one.offload != "none":
        heading += ", with experts in host memory"
    if one.best_at:
        heading += ": " + ", and ".join(MERITS[merit] for merit in one.best_at)
    out.print(heading, style="bold", soft_wrap=True)
    longer = f" ({one.longest_context:,} fit)" if one.longest_context > one.context else ""
    facts = [f"{one.context:,} tokens{longer}", f"{one.frames} frames"]
    if one.tokens_per_second and one.first_token_seconds:
        drafted = f" ({one.tokens_per_second_with_drafts:.0f} with drafts)" if one.tokens_per_second_with_drafts else ""
        facts.append(f"{one.tokens_per_second:.0f} tokens a second{drafted}")
        facts.append(f"a wait of {one.first_token_seconds:.0f} s")
    out.print(f"  {', '.join(facts)}\n  {one.command}\n", soft_wrap=True)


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
    if plan.first_token_seconds and plan.footprint.video.most_frames:
        length = format_time(plan.video_seconds)
        out.print(f"About {plan.first_token_seconds:.1f} seconds to the first token, for {length} of 1080p video.")
    if plan.longest_context > plan.shape.context:
        out.print(f"Up to {plan.longest_context:,} tokens fit, with --context.")
    reserve = f"Of what is left, {format_size(plan.shares[0].reserve)} on each card is the reserve."
    print_notes([Note.of(reserve), *plan.notes], verbose, out)
    for number, command in enumerate(plan.commands * plan.fits, start=1):
        out.print(f"\n# Machine {number}\n{command}" if len(plan.commands) > 1 else f"\n{command}", soft_wrap=True)
