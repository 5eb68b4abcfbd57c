"""`doctor`: the machine's state, and what to do about each problem. The exit status is 1 if there is one."""

import argparse
from pathlib import Path
from typing import Any

import rich.table
from rich import box

from cli.report import HEADING, Table, markdown, problems_of
from cli.terminal import err, out, print_json
from models.errors import UserError
from models.hardware.diagnosis import examine
from models.hardware.measurements import measure
from models.output import OutputFile, sealed
from models.settings import Settings
from models.utils.units import format_size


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
