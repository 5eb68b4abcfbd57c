"""Records with each answer what made it, so that it can be traced and asked for again."""

import datetime
import secrets
import time
from collections.abc import Callable
from dataclasses import replace

from .. import __version__
from ..conversation import Delta, Event, Request
from ..results import Reply, Run
from ..settings import Generation
from .base import Backend, Sink

ALWAYS = {"system", "temperature", "top_p", "seed", "max_new_tokens"}  # the other settings only where they are changed
SEED_BITS = 31  # which every server, and JavaScript, can hold


def recording(backend: Backend, may_lengthen: bool = True) -> Callable[[Request, Sink], Callable[[], None]]:
    """The backend's `submit`, with the defaults for thinking, a seed for a sample that has none, and `run`."""

    def submit(request: Request, sink: Sink) -> Callable[[], None]:
        request = backend.thinking.advise(request, may_lengthen)
        if request.generation.temperature and request.generation.seed is None:
            request = replace(request, generation=request.generation.replace(seed=secrets.randbits(SEED_BITS)))
        first = request.with_system()[0]
        run = describe(backend, request.generation) | {"system": first.text if first.role == "system" else ""}
        fingerprint = backend.fingerprint

        asked_at = time.monotonic()
        first_text_at = 0.0

        def put(event: Event) -> None:
            nonlocal first_text_at
            if isinstance(event, Delta):
                first_text_at = first_text_at or time.monotonic()
            if isinstance(event, Reply):
                frames = sum(len(shown.timestamps) for shown in event.media)
                if (
                    first_text_at
                    and frames > 1
                    and 2 * event.cached_tokens < event.prompt_tokens
                    and not request.low_priority
                ):
                    backend.video_wait = first_text_at - asked_at, frames
                event.run = Run(run | event.run)  # another ShardChat knows better what it ran
                event.fingerprint = event.fingerprint or fingerprint
                if event.tokens_per_second:
                    backend.speeds.append(event.tokens_per_second)
            sink(event)

        return backend.submit(request, put)

    return submit


def describe(backend: Backend, generation: Generation) -> Run:
    plan = backend.plan
    fields = {
        "model": backend.model,
        "revision": plan and plan.revision,
        **(backend.settings.model_dump(include={"base_model", "language_model"}, exclude_none=True) if plan else {}),
        "dtype": plan and plan.dtype,
        "quantize": plan and plan.quantize,
        "context": backend.context,
        **generation.model_dump(include=ALWAYS),
        **generation.model_dump(exclude_defaults=True),
        "seed": generation.seed or 0,
        "version": __version__,
        "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
    }
    return Run(fields)
