"""Real weights and real clips: how well `scan --find` agrees with the times at which a thing is in view.

The clips are from intel-iot-devkit/sample-videos (CC BY 4.0). The times are model-labelled, from contact sheets.
"""

import argparse
from pathlib import Path

import numpy as np

import shardchat
from benchmarks.result import CannotRunError, Result

PEOPLE, CARS, BOTTLES = "one-by-one-person-detection.mp4", "car-detection.mp4", "bottle-detection.mp4"
BELT = "belt.mp4"
LEAST_OVERLAP = {PEOPLE: 0.97, CARS: 0.83, BOTTLES: 0.96, BELT: 0.6}  # to two places
IN_VIEW: dict[tuple[str, str], list[tuple[float, float]]] = {
    (PEOPLE, "a person"): [(6, 19.7), (22.5, 44.7), (50.3, 69.8), (74.4, 86.7), (92.3, 119.8), (123.3, 135.8)],
    (PEOPLE, "a dog"): [],
    (CARS, "a car"): [(4.5, 8.4), (14.7, 18.9), (25.3, 27.7)],
    (CARS, "a person"): [],
    (BOTTLES, "a bottle"): [(0, 39.9)],
    (BELT, "an apple"): [(0.6, 6.5)],
    (BELT, "broccoli"): [(3.4, 9.6)],
    (BELT, "a cauliflower"): [(11.2, 17.5)],
    (BELT, "an orange"): [(15.6, 20)],
    (BELT, "a banana"): [],
    (BELT, "a dog"): [],
    (BELT, "a pineapple"): [],
}


def run(options: argparse.Namespace, folder: Path) -> list[Result]:
    if not options.clips:
        raise CannotRunError("it needs --clips FOLDER")
    results = []
    with shardchat.load(options.model, gpus=options.gpus, data_dir=folder) as model:
        for (clip, thing), right in IN_VIEW.items():
            timeline = model.scan(options.clips / clip, find=thing)
            ticks = np.arange(0, timeline.duration, 0.02)
            found, true = (_inside(ticks, spans) for spans in ([(m.start, m.end) for m in timeline.matches], right))
            if right:
                either, both = float((found | true).mean()), float((found & true).mean())
                least = LEAST_OVERLAP[clip] - 0.005 * (clip != BELT)
                results.append(Result(f"{thing} in {clip}: the union, the intersection", either, both, least))
            else:
                results.append(Result(f"{thing} is not in {clip}: the share with no match", 1, 1 - found.mean(), 1))
    return results


def _inside(ticks: np.ndarray, spans: list[tuple[float, float]]) -> np.ndarray:
    return np.array([any(start <= tick < end for start, end in spans) for tick in ticks])
