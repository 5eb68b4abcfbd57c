"""The measurements behind `doctor --report`. Each trial loads the model, in a process that ends after it."""

import contextlib
import functools
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..checkpoints.catalogue import MODELS
from ..conversation import Attachment, Message, Progress, Request, question
from ..errors import UserError
from ..hardware.survey import open_cards
from ..media.loader import MediaLoader
from ..planning import make_plan
from ..results import Reply
from ..settings import Generation, Settings
from ..utils.scratch import Scratch
from .engine import Engine
from .loading import loader
from .startup import start_engine

QUESTION, ABOUT_A_PICTURE = "Write a long story about a lighthouse.", "Describe this picture."
ANSWER_TOKENS, USERS, CHUNKS_A_CARD, LARGE_PICTURE = 64, 8, 4, 3000
Report = Callable[[Progress], None]


class Trial:
    """An engine in this process. Its answers never end early, and begin with empty KV caches."""

    def __init__(self, settings: Settings, gpus: list[int] | None, report: Report) -> None:
        self.report, self.loader, self.folder = report, MediaLoader(settings), Scratch()
        self.endings: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()
        self.engine: Any = start_engine(settings, open_cards(gpus), self.loader, self._emit, report)
        self.engine.eos_ids, self.plan, self.numbers = set(), self.engine.plan, itertools.count()
        self.used = [share for share in self.plan.shares if share.holds and share.card.gpu != "cpu"]
        self.drafting = self.engine.drafting
        self.engine.drafting = None  # the other figures are those of plain steps
        self.sees = self.engine.family.sees != "nothing"
        self.tokens = min(ANSWER_TOKENS, self.plan.shape.context // 4)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            self.engine.run()
        except Exception as fault:
            self.endings.put(fault)

    def _emit(self, _: int, event: Any) -> None:
        if isinstance(event, Reply | Exception):
            self.endings.put(event)
        elif isinstance(event, Progress):
            self.report(event)

    def close(self) -> None:
        self.engine.close()
        self.loader.close()
        self.folder.close()

    def ask(self, texts: list[str], tokens: int, files: list[Attachment] | None = None) -> dict[str, Any]:
        """All at once. Gives the first one's tokens, and everyone's tokens a second from the first token on."""
        if isinstance(self.engine, Engine):
            self.engine.inbox.put(self.engine.prefix_cache.clear)
        generation = Generation(max_new_tokens=tokens, repetition_penalty=1)
        requests = [Request((question(text, files or []),), generation) for text in texts]
        sequences = [self.engine.submit(next(self.numbers), request) for request in requests]
        for _ in sequences:
            if isinstance(ending := self.endings.get(), Exception):
                raise ending
            self.reply = ending
        seconds = time.monotonic() - min(sequence.completion.first_token_at for sequence in sequences)
        rate = (sum(len(sequence.output_ids) for sequence in sequences) - 1) / seconds
        return {"prompt": sequences[0].prompt.ids, "tokens": sequences[0].output_ids, "tokens_per_second": rate}

    def picture(self, side: int, seed: int = 0) -> list[Attachment]:
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(pixels).resize((side, side)).save(path := Path(self.folder.path, f"{side}-{seed}.bmp"))
        return [Attachment(path, "picture")]

    def text(self, tokens: int) -> str:
        """A question whose prompt has a little under so many tokens."""
        count = self.engine.family.count_tokens
        around = len(self.engine.family.tokens([Message("user", ("?",))])[0])
        return " seven" * max(1, (tokens - around - 8) * 100 // count(" seven" * 100))

    def answers(self) -> dict[str, Any]:
        """Asks about a picture, which also warms the model up, and then asks a question."""
        seen = self.ask([ABOUT_A_PICTURE], self.tokens, self.picture(224)) if self.sees else {}
        return self.ask([QUESTION], self.tokens) | {"picture_tokens": seen.get("tokens", [])}

    def drafted(self) -> dict[str, Any]:
        """The answer to the question with drafts, and how many of their tokens were checked and accepted."""
        self.engine.drafting = self.drafting
        found = self.ask([QUESTION], self.tokens)
        self.engine.drafting = None
        return found | {"drafted": self.reply.drafted_tokens, "accepted": self.reply.accepted_tokens}

    def peaks(self) -> list[dict[str, Any]]:
        """Gives each card's peaks: since the load began, and after the largest picture and a full context."""
        if not isinstance(self.engine, Engine):
            if self.sees:
                self.ask(["?"], 1, self.picture(LARGE_PICTURE))
        elif towers := self.engine.runner.encoder.towers:
            length = len(self.ask(["?"], 1, self.picture(LARGE_PICTURE))["prompt"])
            rest = self.engine.runner.new_cache()  # stands for the text that would fill the context
            rest.resize(self.plan.shape.context - length)
            for seed in range(1, len(towers) + 1):
                self.ask(["?"], 1, self.picture(LARGE_PICTURE, seed))
            rest.free()
        self.ask([self.text(self.plan.shape.context)], 2)
        return [
            {
                "gpu": share.card.gpu,
                "planned": share.planned,
                "allocated": torch.cuda.max_memory_allocated(self.engine.devices[share.card.gpu]),
                "reserved": torch.cuda.max_memory_reserved(self.engine.devices[share.card.gpu]),
            }
            for share in self.used
        ]

    def overlap(self) -> float:
        """How many times as fast a long prompt is read as when each chunk waits for the one before."""
        shape, depths, seconds = self.plan.shape, self.engine.depths, []
        text = self.text(min(shape.context, CHUNKS_A_CARD * len(self.used) * shape.chunk))
        stream = torch.cuda.current_stream(self.engine.runner.entry)
        for depth in (1, depths["prefill"]):
            depths["prefill"] = depth
            start = stream.record_event(torch.cuda.Event(enable_timing=True))
            self.ask([text], 1)
            (end := stream.record_event(torch.cuda.Event(enable_timing=True))).synchronize()
            seconds.append(start.elapsed_time(end))
        return seconds[0] / seconds[1]


def most_tokens_per_second(loaded: loader.Loaded) -> float:
    """Gives the speed that the model would have if a token took only the time to read its bytes."""
    plan = loaded.plan
    bandwidths = {share.card.gpu: (share.card.bandwidth or math.inf) * 1e9 for share in plan.shares}
    return 1 / (
        sum(part.token.bytes / bandwidths[plan.assignment[part.name]] for part in plan.footprint.parts) or math.inf
    )


def as_planned(settings: Settings, gpus: list[int] | None, report: Report) -> dict[str, Any]:
    with contextlib.closing(Trial(settings, gpus, report)) as trial:
        plan, family, runner = trial.plan, trial.engine.family, trial.engine.runner
        users = min(USERS, plan.shape.batch)
        found = {
            "plan": plan,
            "model_type": family.config.model_type,
            "base": family.checkpoint.whole.name,
            "is_listed": plan.model in MODELS,
            "comes_quantized": bool(family.text_checkpoint.stored_as),
            "ours": trial.answers(),
            "peaks": trial.peaks() if trial.used else [],
            "users": users,
            "together": trial.ask([f"{number}. {QUESTION}" for number in range(users)], trial.tokens),
        }
        if trial.drafting:
            found["drafts"] = trial.drafted()
        if trial.used and "cpu" not in plan.assignment.values():
            found["most_tokens_per_second"] = most_tokens_per_second(runner.loaded)
            if family.causal and runner.stages > 1:
                found["overlap"] = trial.overlap()
        if plan.graphs:
            runner.graphs = None
            found["eager"] = trial.answers()
        return found


def answers(settings: Settings, gpus: list[int] | None, report: Report) -> dict[str, Any]:
    with contextlib.closing(Trial(settings, gpus, report)) as trial:
        return trial.answers()


def speed(settings: Settings, gpus: list[int] | None, report: Report) -> dict[str, Any]:
    """One user's tokens a second, and whether the kernels wrote them."""
    with contextlib.closing(Trial(settings, gpus, report)) as trial:
        return trial.ask([QUESTION], trial.tokens) | {"kernels": trial.plan.kernels}


def stock(settings: Settings, gpus: list[int] | None, prompt: list[int], tokens: int, report: Report) -> dict[str, Any]:
    """transformers' own `generate`, with its own attention, cache and hooks, on the map of `device_map="auto"`."""
    cards = open_cards(gpus)
    settings = settings.replace(placement="accelerate", device_map=None, context=64, kernels="off")
    family, plan = make_plan(settings, cards, to_load=True)
    if not plan.fits:
        raise UserError(plan.refusal)
    if plan.footprint.has_experts and plan.quantize != "none":
        raise UserError("Stock transformers cannot quantize experts.")
    model = loader.load_weights(family, plan, settings, loader.devices_of(cards), report, as_stock=True)
    ids = torch.tensor([prompt], device=model.get_input_embeddings().weight.device)
    generate = functools.partial(
        family.generator(model).generate,
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        repetition_penalty=1.0,
    )
    seconds = []
    for count in (2, 1, tokens):  # to warm up, for the first token alone, and for all
        started = time.monotonic()
        output = generate(max_new_tokens=count, min_new_tokens=count)[0].tolist()
        seconds.append(time.monotonic() - started)
    return {"tokens_per_second": (tokens - 1) / (seconds[2] - seconds[1]), "tokens": output[-tokens:]}
