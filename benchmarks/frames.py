"""Busy 1080p footage: what its frames cost beyond decoding, how busy they keep the cores, and what `auto` adds."""

import argparse
import contextlib
import pickle
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import av
import numpy as np
import psutil
from PIL import Image

import shardchat
from benchmarks.length import repeat
from benchmarks.result import Result
from models.checkpoints.checkpoint import Checkpoint
from models.conversation import Attachment
from models.families import family_of
from models.media.decode import pixels, video
from models.media.decode.pixels import Cutter
from models.media.fit.budget import spread
from models.media.loader import MediaLoader
from models.media.source import View
from models.process import CORES
from models.settings import Settings
from tests.support import checkpoints
from tests.support.watchman import Watchman

FRAMES, SIZE, TOKENS = 436, (420, 224), 26_160  # as Qwen2-VL-7B is shown four minutes
RATE, PIECE_SECONDS = 30, 8  # a keyframe every 240 frames, near x264's default
BATCH_TOKENS = 2048
PARTS = 10  # of the video, of which one is timed stage by stage
NEVER = threading.Event()


@dataclass
class Cost:
    cpu: float = 0.0
    wall: float = 0.0


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    long = four_minutes(folder)
    short = repeat(folder / "piece.mp4", folder / "short.mp4", 184 // PIECE_SECONDS, PIECE_SECONDS)
    return [*_frames(long, folder), _sampling(short, folder, options.repeats)]


def four_minutes(folder: Path) -> Path:
    return repeat(_film(folder / "piece.mp4"), folder / "long.mp4", 240 // PIECE_SECONDS, PIECE_SECONDS)


def _frames(path: Path, folder: Path) -> list[Result]:
    family = family_of(Checkpoint.find(str(model := checkpoints.qwen2(folder / "model"))))
    family.open([model], trust_remote_code=False)
    with contextlib.closing(MediaLoader(Settings())) as loader:
        loader.check_is_media(Attachment(path, path.name))  # starts the decoder
        with _measured() as opening:
            media = loader.open(0, Attachment(path, path.name), NEVER)
        view, started = View(media, "video", *SIZE, TOKENS, spread(media, FRAMES)), time.process_time()
        with _measured() as reading:
            pictures = list(loader.frames(view, NEVER))
        receiving = time.process_time() - started
    with _measured() as batching:
        for _ in family.batches(view, iter(pictures), BATCH_TOKENS):
            pass
    decoding, resizing, converting = _stages(path, view)
    beyond = converting + receiving
    return [
        Result(f"CPU time beyond decoding, {FRAMES} frames, against 1.5 s", 1.5, beyond, most=1),
        Result("That time, against resizing full-size RGB copies (s)", resizing, beyond),
        Result("Cores that are busy meanwhile, against all", CORES, reading.cpu / reading.wall, least=0.85),
        Result("CPU time with decoding, against every frame and RGB copies (s)", decoding + resizing, reading.cpu),
        Result("CPU time to hash and probe the file, against reading its frames (s)", reading.cpu, opening.cpu),
        Result("CPU time to make Qwen's batches, against reading the frames (s)", reading.cpu, batching.cpu),
    ]


def _stages(path: Path, view: View) -> list[float]:
    """The CPU times to decode every frame, and to have the chosen ones ready to send, by Pillow and by our converter.

    They are timed on the video's first part, in one thread. A difference of two whole runs would drown in noise.
    """
    convert, wanted = pixels.converter(Cutter(view.media.source, SIZE)), set(view.frames)
    spent = np.zeros(3)
    with video.open_video(path) as (container, stream):
        stream.codec_context.thread_count = 1
        frames = container.decode(stream)
        for number in range(len(view.media.source.times) // PARTS):
            marks = [time.thread_time()]
            frame = next(frames)
            marks.append(time.thread_time())
            if number in wanted:
                whole = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
                pickle.dumps(whole.resize(SIZE, reducing_gap=4))
                marks.append(time.thread_time())
                pickle.dumps(convert(frame, 1))
                marks.append(time.thread_time())
            spent[: len(marks) - 1] += np.diff(marks)
    return list(PARTS * spent)


def _sampling(path: Path, folder: Path, repeats: int) -> Result:
    """Each question has a program of its own, so that nothing is cached. The model is a mock in this process."""
    costs: dict[Literal["even", "auto"], list[float]] = {"even": [], "auto": []}
    shown = set()
    with Watchman() as server:
        for number, sampling in enumerate([*costs] * repeats):
            with shardchat.connect(server.url, data_dir=folder / f"data{number}", sampling=sampling) as model:
                model.ask("Ready?", path.with_name("piece.mp4"), max_frames=1, sampling="even")  # starts the decoder
                with _measured() as cost:
                    reply = model.ask("What happens?", path)
            costs[sampling].append(cost.cpu)
            shown.add(tuple(reply.media[0].timestamps))
    assert len(shown) == 1, "busy footage gets even frames"
    even, auto = map(statistics.median, costs.values())
    return Result("CPU time of a question about three busy minutes, auto against even (s)", even, auto, most=1.3)


@contextlib.contextmanager
def _measured() -> Iterator[Cost]:
    """Counts the CPU time of this process and of its decoders."""
    cost = Cost(-_cpu_seconds(), -time.perf_counter())
    yield cost
    cost.cpu += _cpu_seconds()
    cost.wall += time.perf_counter()


def _cpu_seconds() -> float:
    return time.process_time() + float(sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children()))


def _film(path: Path) -> Path:
    """A camera that circles over a detailed scene, at 8 Mbit/s."""
    random = np.random.default_rng(0)
    layers = (Image.fromarray(random.integers(0, 256, (9 * n, 16 * n, 3), np.uint8)) for n in (1, 6, 30))
    scene = np.mean([np.asarray(one.resize((2400, 1560), Image.Resampling.BICUBIC)) for one in layers], 0)
    pixels = scene.astype(np.uint8)
    with av.open(str(path), "w") as container:
        how = {"preset": "superfast", "g": str(RATE * PIECE_SECONDS), "sc_threshold": "0", "b": "8M"}
        stream = container.add_stream("libx264", rate=RATE, options=how)
        stream.width, stream.height = 1920, 1080
        for angle in np.linspace(0, 2 * np.pi, RATE * PIECE_SECONDS, endpoint=False):
            left, top = round(240 + 240 * np.cos(angle)), round(240 + 240 * np.sin(angle))
            picture = np.ascontiguousarray(pixels[top : top + 1080, left : left + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    return path
