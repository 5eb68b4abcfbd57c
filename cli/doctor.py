"""`doctor`: the machine's state, and what to do about each problem. The exit status is 1 if there is one.

With --report, the findings are also written as Markdown that may be pasted in public.
"""

import argparse
import getpass
import platform
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import rich.table
from rich import box

from cli.terminal import err, out, print_json
from models.errors import UserError
from models.hardware.cards import label
from models.hardware.diagnosis import examine
from models.hardware.measurements import Measurements, Result, measure
from models.output import OutputFile, sealed
from models.settings import Settings
from models.utils.units import format_size

PATH = re.compile(r"""(?<![\w.:/])(?:[A-Za-z]:\\|~?/|\.\.?/)[^\s'"`,;()]*[^\s'"`,;().]""")
HEADING = "# ShardChat report"
Table = tuple[list[str], Iterable[Iterable[object]]]


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if path := arguments.report and Path(arguments.report).expanduser():
        if settings.backend != "local":
            raise UserError("--report measures ShardChat's own engine. Leave out --backend.")
        (report := OutputFile(path, HEADING, arguments.overwrite)).check()
    with err.status("Testing the cards and the packages") as status:
        findings = examine(settings)
        if path:
            measured = measure(settings, lambda trial, progress: status.update(f"{trial}: {progress.text}"))
            findings["problems"] += [
                {"problem": problem, "remedy": remedy} for problem, remedy in problems_of(measured)
            ]
            findings["ok"] = not findings["problems"]
            report.write(sealed(markdown(findings, _tables(findings), measured, settings)))
    if arguments.json:
        print_json(findings)
    else:
        _show(findings)
    if path:
        err.print(f"The report is in {path}.")
    return 0 if findings["ok"] else 1


def _tables(findings: dict[str, Any]) -> list[Table]:
    yes, intact = {True: "yes", False: "no"}, {True: "ok", False: "CORRUPTED"}
    cards = [
        (
            f"GPU {card['gpu']}",
            card["name"],
            format_size(card["free"]),
            format_size(card["total"]),
            yes[card["native_bfloat16"]],
            "ok" if graphs["ok"] else "FAILED",
        )
        for card, graphs in zip(findings["cards"], findings["graphs"], strict=True)
    ]
    copies = [
        (f"GPU {c['from']} -> {c['to']}", yes[c["peer_access"]], intact[c["direct"]], intact[c["through_host"]])
        for c in findings["copies"]
    ]
    kernels = [(f"GPU {one['gpu']}", one["detail"] or "ok", one["remedy"]) for one in findings["kernels"]]
    return [
        (["Card", "Name", "Free", "Total", "Native bfloat16", "CUDA graphs"], cards),
        (["Card", "Triton kernels", "Remedy"], kernels),
        (["Copy", "Peer access", "Direct", "Through the host"], copies),
        (["Extension", "Version", "Status", "Detail"], [extension.values() for extension in findings["extensions"]]),
    ]


def _show(findings: dict[str, Any]) -> None:
    out.print(", ".join(f"{name} {version}" for name, version in findings["versions"].items() if version))
    for headings, rows in _tables(findings):
        table = rich.table.Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in rows:
            table.add_row(*("" if cell is None else str(cell) for cell in row))
        if table.rows:
            out.print(table)
    for found in findings["problems"]:
        out.print(f"Problem: {found['problem']}", style="red", soft_wrap=True)
        out.print(f"  Remedy: {found['remedy']}", soft_wrap=True)
    if findings["ok"]:
        out.print("No problems found.", style="green")


def problems_of(found: Measurements) -> list[tuple[str, str]]:
    """Gives each problem that the measurements show, with its remedy."""
    if isinstance(main := found.as_planned, UserError):
        return [("The model could not be measured.", str(main))]
    problems = []
    if found.lost_in_kernels:
        problem = f"Testing the Triton kernels ended the process ({found.lost_in_kernels})."
        problems.append((problem, "ShardChat then loads without them. Use --kernels off, and send us this report."))
    for other, what, remedy in (
        (
            found.unsplit,
            "The split model answers otherwise than one card.",
            "Unlike cards may round differently. With like cards, try --transfer host, and send us this report.",
        ),
        (
            found.through_host,
            "Direct copies and copies through the host give different answers.",
            "Use --transfer host.",
        ),
        (main.get("eager"), "CUDA graphs change the answer.", "Use --graphs off, and send us this report."),
    ):
        if isinstance(other, dict) and _answers(other) != _answers(main["ours"]):
            problems.append((what, remedy))
    for peak in main["peaks"]:
        if peak["reserved"] > peak["planned"] + main["plan"].shares[0].reserve:
            problem = f"GPU {peak['gpu']} took {format_size(peak['reserved'] - peak['planned'])} more than its plan."
            problems.append((problem, "Raise --reserve, and send us this report."))
    return problems


def markdown(examined: dict[str, Any], tables: list[Table], found: Measurements, settings: Settings) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in examined["versions"].items() if version)
    blocks = [HEADING, f"{versions}, on {platform.system()} {platform.machine()}."]
    blocks += [f"- **Problem:** {one['problem']} {one['remedy']}" for one in examined["problems"]] or [
        "No problems found."
    ]
    blocks += ["## Machine", *(_table(*table) for table in tables)]
    if isinstance(found.as_planned, dict):
        blocks += _model(found.as_planned, found)
    is_listed = isinstance(found.as_planned, dict) and found.as_planned["is_listed"]
    base = found.as_planned["base"] if isinstance(found.as_planned, dict) else None  # an adapter's note names it
    models = [settings.language_model, settings.base_model, *([] if is_listed else [settings.model, base])]
    models.append(settings.draft_model)
    return _anonymous("\n\n".join(filter(None, blocks)) + "\n", [model for model in models if model])


def _model(main: dict[str, Any], found: Measurements) -> Iterator[str]:
    plan = main["plan"]
    name = plan.model if main["is_listed"] else f"An unlisted checkpoint of the type {main['model_type']}"
    yield "## Model"
    yield (
        f"{name}: {format_size(sum(share.weights for share in plan.shares))} of weights, {plan.dtype}, quantization "
        f"{plan.quantize}, {plan.attention}, {plan.shape.context:,} tokens, batches of up to {plan.shape.batch}."
    )
    yield "\n".join(f"- {note}" for note in plan.notes)
    yield "## Planned against real peak memory"
    yield "After the largest picture and a full context."
    peaks = {peak["gpu"]: peak for peak in main["peaks"]}
    yield _table(
        ["Card", "Holds", "Planned", "Peak allocated", "Peak reserved"],
        (
            [label(share.card.gpu), ", ".join(share.holds), format_size(share.planned)]
            + [
                format_size(peak[kind]) if (peak := peaks.get(share.card.gpu)) else ""
                for kind in ("allocated", "reserved")
            ]
            for share in plan.shares
        ),
    )
    yield "## Answers and speed"
    yield _table(["Measure", "Result"], _comparisons(main, found))
    yield "## Each precision"
    yield "Tokens a second for one user."
    yield _table(["Quantization", "With the kernels", "On the plain path"], _speeds(found))


def _speeds(found: Measurements) -> Iterator[tuple[str, str, str]]:
    def cell(result: Result | None, kernels: bool) -> str:
        if isinstance(result, dict) and result.get("kernels", kernels) == kernels:
            return f"{result['tokens_per_second']:.1f}"
        return f"Not measured: {result if isinstance(result, UserError) else 'the kernels do not run'}"

    for quantize in dict.fromkeys(quantize for quantize, _ in found.speeds):
        yield quantize, cell(found.speeds.get((quantize, True)), True), cell(found.speeds[quantize, False], False)


def _comparisons(main: dict[str, Any], found: Measurements) -> Iterator[tuple[str, str]]:
    ours, rate = main["ours"], main["ours"]["tokens_per_second"]

    def tokens(other: Result | None, otherwise: str) -> str:
        if not isinstance(other, dict):
            return f"Not measured: {other or otherwise}"
        mine, theirs = _answers(ours), _answers(other)
        same = sum(a == b for a, b in zip(mine, theirs, strict=True))
        return f"The same {same} tokens" if mine == theirs else f"DIFFERENT: {same} of {len(mine)} tokens agree"

    def speed(other: Result | None, otherwise: str) -> str:
        if not isinstance(other, dict):
            return f"Not measured: {other or otherwise}"
        return f"{other['tokens_per_second']:.1f} (ShardChat is {rate / other['tokens_per_second']:.2f}x that)"

    no_graphs = (
        f"capturing them ended the process ({found.lost_in_capture})" if found.lost_in_capture else "no graphs are used"
    )
    yield "Split against one card", tokens(found.unsplit, "the model is not split")
    if found.through_host:
        yield "Split against the same through the host", tokens(found.through_host, "")
    yield "Graphs against eager", tokens(main.get("eager"), no_graphs)
    overlap = main.get("overlap")
    yield (
        "Overlap on a long prompt",
        f"{overlap:.2f}x one card at a time" if overlap else "Not measured: no prompt is split",
    )
    yield "Tokens a second, one user", f"{rate:.1f}"
    estimate = main["plan"].tokens_per_second
    yield (
        "The plan's estimate of that",
        f"{estimate:.1f} (ShardChat is {rate / estimate:.2f}x that)" if estimate else "None",
    )
    if most := main.get("most_tokens_per_second"):
        yield "Share of the memory bandwidth", f"{rate / most:.0%}"
    if drafts := main.get("drafts"):
        yield "Drafted tokens that were accepted", f"{drafts['accepted']} of {drafts['drafted']}"
        yield "Tokens a second, with drafts", f"{drafts['tokens_per_second']:.1f}"
    yield "Tokens a second, eager", speed(main.get("eager"), no_graphs)
    yield "Tokens a second, stock transformers", speed(found.stock, "")
    yield f"Tokens a second, {main['users']} users together", f"{main['together']['tokens_per_second']:.1f}"


def _answers(result: dict[str, Any]) -> list[int]:
    return [*result["tokens"], *result["picture_tokens"]]


def _table(headings: list[str], rows: Iterable[Iterable[object]]) -> str:
    cells = [[" ".join(str("" if cell is None else cell).split()).replace("|", "\\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells]) if cells else ""


def _anonymous(text: str, models: list[str]) -> str:
    """Notes and errors may quote a path or a model's name, and either may hold a person's."""
    for model in models:
        folder = Path(model).expanduser().absolute()
        for name in (str(folder), model, folder.name):
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "[model]", text) if name else text
    for folder in {Path.cwd(), Path.home()} - {Path("/")}:  # these may hold spaces, at which PATH would stop
        text = text.replace(str(folder), "/folder")
    text = PATH.sub("[path]", text)
    for name in filter(None, (getpass.getuser(), platform.node())):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "[name]", text)
    return text
