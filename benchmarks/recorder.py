"""A recorder's folder, with a mock server: files that come and go, many short files, and many matches."""

import argparse
import shutil
import time
import timeit
from array import array
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av

import shardchat
from benchmarks.length import repeat
from benchmarks.result import Result
from models.conversation import Attachment
from models.media.footage.recordings import Recording
from models.media.source import Media, Source
from models.media.windows import Sample, Segment
from models.tasks.footage import RecordingPart
from models.tasks.judge import Judgement
from models.tasks.odds import Calibration
from models.tasks.scan.finder import Finder
from models.tasks.scan.windows import PendingWindow
from tests.support import camera
from tests.support.watchman import Watchman

FILES, SECONDS = 60, 10


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    return [_rolling(folder), _short_files(folder), _matches(folder)]


def _rolling(folder: Path) -> Result:
    """Requests with pictures are counted. The summary is of all the footage, and so is asked for again."""
    (night := folder / "rolling").mkdir()
    files = [camera.film(folder / f"20261225_08{n:02}00.mp4", 10, [camera.Event(4)], seed=n) for n in range(6)]
    with Watchman() as server:

        def requests(videos: Path, data: str) -> int:
            server.asked.clear()
            with shardchat.connect(server.url, data_dir=folder / data) as model:
                model.scan(videos)
            return sum(bool(pictures) for _, pictures in server.asked)

        for file in files[:-1]:
            shutil.copy(file, night)
        requests(night, "kept")
        (night / files[0].name).unlink()
        shutil.copy(files[-1], night)
        return Result(
            "Requests after a file came and one went, against the new one's alone",
            requests(files[-1], "new"),
            requests(night, "kept"),
            most=1,
        )


def _short_files(folder: Path) -> Result:
    (many := folder / "many").mkdir()
    piece = camera.film(folder / "piece.mp4", SECONDS, [camera.Event(4)], (1280, 720), rate=15, noise=3, dusk=0)
    for number in range(FILES):
        _copy(piece, many / f"20261225_08{number // 6:02}{number % 6}0.mp4", str(number))
    whole = repeat(piece, folder / "whole.mp4", FILES, seconds=SECONDS)
    times = [_time_scan(videos, folder / f"data {videos.name}") for videos in (whole, many)]
    return Result(
        f"A scan of {FILES} files of {SECONDS} seconds, against one of them all (s)", times[0], times[1], most=1.5
    )


def _copy(source: Path, target: Path, title: str) -> None:
    """With another title, since work is stored by a file's content."""
    with av.open(str(source)) as read, av.open(str(target), "w") as written:
        written.metadata["title"] = title
        stream = written.add_stream_from_template(read.streams.video[0])
        for packet in (packet for packet in read.demux(video=0) if packet.dts is not None):
            packet.stream = stream
            written.mux(packet)


def _time_scan(videos: Path, data: Path) -> float:
    with Watchman() as server, shardchat.connect(server.url, data_dir=data) as model:
        started = time.perf_counter()
        model.scan(videos)
        return time.perf_counter() - started


def _matches(folder: Path) -> Result:
    """Each second frame matches. The answers are given, so only the finder's own work is timed."""
    return Result(
        "Drawing matches from 20,000 frames, against 2,000 (s)", _time_finder(2_000), _time_finder(20_000), most=12
    )


def _time_finder(count: int) -> float:
    times = array("d", range(count))
    media = Media(0, Attachment(Path(), ""), "", Source(2, 2, "pyav", times, duration=count))
    part = RecordingPart(media, Recording("", 0, count, 0), 0, count)
    judge: Any = SimpleNamespace(
        generation=None,
        question="",
        calibration=Calibration(),
        ask_index=lambda _: lambda _: True,
        decide=lambda answer, _: Judgement(0.9, answer["word"]),
    )

    def draw() -> None:
        finder = Finder(judge, set())
        for frame in range(count):
            segment = Segment(False, (Sample(frame, frame, frame + 1),))
            window = PendingWindow(part, segment, [], answers={0: {"word": bool(frame % 2)}})
            finder.plan(window)
            finder.conclude(window)
        assert len(finder.matches()) == count // 2

    return min(timeit.repeat(draw, number=1, repeat=5))
