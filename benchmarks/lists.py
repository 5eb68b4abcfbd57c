"""A batch over a dataset or a document: shared files, long lists, the choice of pages, and page by page."""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet

import shardchat
from benchmarks.length import host_memory
from benchmarks.result import Result
from benchmarks.scan import APP
from tests.support import camera, pdfs
from tests.support.stand_in import StandIn

FILLER = (
    "the company shall report each year on its sales costs staff sites and plans to the board which will then review "
    "what was paid for under this agreement and how many of the goods were sent in time"
)
FACTS = {
    "The forklift is serviced by Hallam Engineering.": "Who services the forklift?",
    "Visitors park behind the canteen.": "Where can a visitor leave a car for parking?",
    "The warranty lasts for thirty months.": "How long is the warranty?",
    "Refunds are paid within nine days.": "When will I get my refund?",
    "The server room is kept at 18 degrees.": "How cold is the server room?",
    "Fire drills take place in March.": "In which month is the fire drill?",
    "The dividend was 41 cents a share.": "What dividend did the company pay?",
    "Night shifts earn a quarter more.": "How much extra is paid for working at night?",
    "The roof was replaced in 2019.": "When was the roof last renewed?",
    "Disputes go to the court in Leeds.": "Which court hears a dispute under this agreement?",
    "Each pallet may weigh 900 kilograms.": "What is the heaviest that a pallet can be?",
    "Passwords expire after ninety days.": "How often must staff change their password?",
    "The auditor found two errors.": "What did the auditors find?",
    "Bicycles are stored in the basement.": "Where do I put my bicycle?",
    "The lease ends in June 2031.": "When does the lease run out?",
    "Solar panels supply a third of the power.": "How much power is solar?",
    "Interns are paid 900 euros.": "What does an intern earn?",
    "The logo must be printed in green.": "What colour is the logo?",
    "Exports to Norway doubled.": "How did sales in Norway change?",
    "Smoking is allowed only at the gate.": "Where may the staff smoke?",
}


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    for count in (10_000, 100_000):
        items = ({"id": n, "prompt": f"What is {n} and one?", "expected": str(n + 1)} for n in range(count))
        (folder / f"{count}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    (_, short), (_, long) = (_batch(folder / f"{count}.jsonl", "out.jsonl") for count in (10_000, 100_000))
    for count in (10_000, 100_000):
        table = {"question": [f"What is {n} and one?" for n in range(count)], "answer": [n % 2 for n in range(count)]}
        table |= {"options": [["odd", "even"]] * count, "hint": [f"{n:0200}" for n in range(count)]}
        pyarrow.parquet.write_table(pyarrow.table(table), folder / f"{count}.parquet")
    few, many = (_memory_to_read(folder / f"{count}.parquet") for count in (10_000, 100_000))
    thin, thick = (_batch(pdfs.pdf(folder / f"{count}.pdf", count), "out.md", "--each-page") for count in (30, 300))
    return [
        _shared_videos(options, folder),
        Result("Peak host memory, 100,000 items against 10,000 (MiB)", short, long, most=1.3),
        Result("Peak host memory to read Parquet, 100,000 rows against 10,000 (MiB)", few, many, most=1.3),
        _pages_found(folder),
        Result("--each-page, 300 pages against 30 (s)", thin[0], thick[0], most=11),
        Result("--each-page, peak host memory, 300 pages against 30 (MiB)", thin[1], thick[1], most=1.15),
    ]


def _shared_videos(options: argparse.Namespace, folder: Path) -> Result:
    """Each run has videos of its own, so that it finds nothing in the caches."""
    times = []
    with shardchat.load(options.model, gpus=options.gpus, max_new_tokens=4, no_history=True) as model:
        model.ask("Hello")
        for questions in (1, 10):
            videos = [camera.film(folder / f"{questions} {n}.mp4", 8, seed=10 * questions + n) for n in range(5)]
            items = [{"file": video, "prompt": f"Is thing {n} there?"} for n in range(questions) for video in videos]
            started = time.perf_counter()
            assert not any(row.error for row in model.batch(items))
            times.append(time.perf_counter() - started)
    return Result("Ten questions about each of five videos, against one (s)", times[0], times[1], most=3)


def _pages_found(folder: Path) -> Result:
    chance = random.Random(0)
    texts = ["\n".join(" ".join(chance.choices(FILLER.split(), k=12)) for _ in range(25)) for _ in range(200)]
    places = chance.sample(range(200), len(FACTS))
    for place, fact in zip(places, FACTS, strict=True):
        texts[place] += "\n" + fact
    report = pdfs.pdf(folder / "report.pdf", 200, texts=texts)
    with StandIn() as server, shardchat.connect(server.url, api_key=server.key, data_dir=folder) as model:
        shown = [[one.page for one in model.ask(question, report).media] for question in FACTS.values()]
    found = sum(place + 1 in pages for place, pages in zip(places, shown, strict=True))
    return Result(f"Questions whose page of 200 is among the {len(shown[0])} shown", len(FACTS), found, least=0.95)


def _memory_to_read(source: Path) -> float:
    """A batch has read its whole list when it shows its first item."""
    with StandIn(key="none") as server:
        words = [str(source), "--output", f"{source}.jsonl", "--backend", server.url, "--backend-key", "none"]
        with subprocess.Popen(
            [sys.executable, APP, "batch", *words, "--no-history"], stderr=subprocess.PIPE, text=True
        ) as batch:
            assert batch.stderr
            assert "first item" in batch.stderr.readline()
            status = Path(f"/proc/{batch.pid}/status").read_text()
            batch.kill()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def _batch(source: Path, output: str, *flags: str) -> tuple[float, float]:
    """Its time and its peak memory. The model is a mock in this process."""
    with StandIn() as server:
        words = [str(source), "--output", f"{source}.{output}", "--backend", server.url, "--backend-key", server.key]
        started, peak = time.perf_counter(), 0.0
        batch = subprocess.Popen([sys.executable, APP, "batch", *words, "--no-history", *flags])
        while batch.poll() is None:
            peak = max(peak, host_memory(batch.pid))
            server.streams.clear()
            time.sleep(0.05)
        assert batch.returncode == 0
        return time.perf_counter() - started, peak
