"""Compares the engine with stock `generate` on small copies of transformers' architectures.

    python -m scripts.sweep [--text] [MODEL_TYPE ...]

Each runs in float32 on two simulated cards with broken peer copies. The exit status is 1 if any answers otherwise.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from models.errors import UserError, gist
from models.families import FAMILIES
from models.families.generic_anatomy import TEXT_ONLY, WITH_PICTURES
from models.results import Shown
from tests import simulator
from tests.support import clips, stock
from tests.support.harness import running, said, user
from tests.support.miniatures import miniature
from tests.support.stock_chat import stock_answer

TOKENS, SIZE, CHUNK = 4, (112, 84), 100


def compare(kind: str, root: Path) -> tuple[str, str]:
    """The outcome, and its cause."""
    if any(kind in family.model_types for family in FAMILIES):
        return "has a family", ""
    pictures = [root / "photo.png"] * (kind in WITH_PICTURES)
    question = user(*pictures, "What is in this picture? Tell me what happens next.")
    simulator.detach()
    try:
        folder = miniature(kind, root / kind)
        shown = Shown(index=0, kind="image", width=SIZE[0], height=SIZE[1], timestamps=(), tokens=0)
        stock_answer(folder, (question,), (shown,) * len(pictures), TOKENS)
    except Exception as error:
        return "not built", gist(error)

    def agrees(*messages: Any) -> Any:
        reply = model.ask(*messages, tokens=TOKENS, max_frames=4)
        expected = stock_answer(folder, messages, tuple(reply.media), TOKENS)
        assert (reply.prompt_tokens, reply.ids) == expected, f"{reply.prompt_tokens, reply.ids} is not {expected}"
        return reply

    machine, seen = simulator.Rig(root / f"{kind}-cards", "2x24GiB", broken_peer=True).attach(), ""
    try:
        with running(folder) as model:
            probes = machine.peer_copies
            model.plan.shape = replace(model.plan.shape, chunk=min(model.plan.shape.chunk, CHUNK))
            reused = agrees(question, said(agrees(question)), user("And then?")).cached_tokens
            if model.engine.family.takes_video:
                seen = "with video"
                agrees(user(root / "clip.mp4", "Describe the video."))
        assert (machine.peer_copies, machine.races) == (probes, 0), "a copy went unguarded"
        for share, card in zip(model.plan.shares, machine.cards, strict=True):
            assert card.peak_ever <= share.planned, f"a card took {card.peak_ever:,} bytes of {share.planned:,} planned"
    except UserError as refusal:
        return "refused", f"{seen} {refusal}"
    except Exception as error:
        return "DIFFERS", f"{seen} {gist(error)}"
    if not model.engine.family.chunked:
        return "matches, read whole", f"{seen} {''.join(note for note in model.plan.notes if note.code == 'no_chunks')}"
    return "matches in chunks and from the cache" if reused else "matches in chunks", seen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--text", action="store_true", help="the text-only architectures")
    flags, outcomes = parser.parse_args(), defaultdict(list)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        clips.photo(Path(folder, "photo.png"), seed=1, size=SIZE)
        clips.clip(Path(folder, "clip.mp4"), seconds=4, size=SIZE)
        for kind in flags.kinds or sorted({*TEXT_ONLY} - {*WITH_PICTURES} if flags.text else WITH_PICTURES):
            outcome, cause = compare(kind, Path(folder))
            print(f"{kind}: {outcome} {cause}", flush=True)
            outcomes[outcome].append(kind)
            stock.load.cache_clear()
    for outcome, kinds in outcomes.items():
        print(f"\n{outcome} ({len(kinds)}): {', '.join(kinds)}")
    return int("DIFFERS" in outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
