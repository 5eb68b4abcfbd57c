"""Times one answer: from stock `generate`, or from any OpenAI-compatible server."""

import statistics
import time
from dataclasses import dataclass
from typing import Any


@dataclass
class Timing:
    first_token: float
    tokens_per_second: float
    text: str
    extras: dict[str, Any]


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def stock_answer(model: Any, processor: Any, inputs: Any, tokens: int, started: float) -> Timing:
    """As Qwen's demo asks: the whole conversation through the processor, then `generate` with a streamer."""
    inputs, clock = inputs.to(model.device, model.dtype), _Clock()
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, use_cache=True, streamer=clock)
    times, text = clock.times[1:], processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return Timing(times[0] - started, (len(times) - 1) / max(times[-1] - times[0], 1e-9), text.strip(), {})


def server_answer(client: Any, messages: list[Any], tokens: int) -> Timing:
    model = client.models.list().data[0].id
    extras: dict[str, Any] = {}
    started, times, text, count = time.perf_counter(), [], "", 0
    for chunk in client.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            times.append(time.perf_counter())
            text += chunk.choices[0].delta.content
        count = chunk.usage.completion_tokens if chunk.usage else count
        extras |= chunk.model_extra or {}
    rate = ((count or len(times)) - 1) / max(time.perf_counter() - times[0], 1e-9)
    return Timing(times[0] - started, rate, text, extras)


def median(timings: list[Timing], figure: str) -> float:
    return float(statistics.median(getattr(timing, figure) for timing in timings))
