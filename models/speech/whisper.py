"""Finds speech with Silero's detector, and has Whisper write it down. It runs in a helper process, on the CPU."""

import functools
import math
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..checkpoints.checkpoint import Checkpoint
from ..conversation import Cue
from ..errors import UserError, printable
from ..media.source import SAMPLE_RATE
from ..process import report_to_parent
from . import pieces
from .pieces import Piece, Sound

THREADS = torch.get_num_threads()  # read before silero_vad is imported, which sets it to 1
CHUNK = 512  # samples for each of the detector's verdicts
LANES = 6  # a piece goes through the detector as so many stretches at once
LEAD_IN = 32  # chunks by which each of them begins early
LARGEST_GAIN = 30
PAUSE = 0.3  # seconds; a piece is cut in the middle of the quietest stretch of this length
UTTERANCE_GAP = 1.2  # seconds without speech, across which Whisper's own times are not trusted
TIMESTAMP_STEP = 0.02
TOKENS_A_SECOND, MOST_TOKENS = 25, 440
LOOPING = 2.4  # text that compresses by more than this is Whisper repeating itself
Span = tuple[float, float]


def transcribe(model: str, model_dir: str | None, heard: Sound) -> Piece:
    """Whisper is fetched and loaded only once there is speech."""
    sound = np.frombuffer(heard.samples, np.int16) / np.float32(32768)
    begins, ends = pieces.span(heard.number)
    start = heard.start if heard.start is not None else begins + _pause(sound, 0)
    end = heard.end if heard.end is not None else begins + _pause(sound, ends - begins - 2 * pieces.MARGIN)
    sound = _between(sound, start - begins, end - begins)
    sound = sound / max(np.abs(sound).max(), 1 / LARGEST_GAIN)
    cues = []
    for speech in _utterances(sound):
        first, last = speech[0][0], speech[-1][1]
        for cue in _load(model, model_dir).write_down(_between(sound, first, last)):
            since, until = _snap(first + cue.start, first + cue.end, speech)
            cues.append(Cue(round(start + since, 2), round(start + until, 2), cue.text))
    return Piece(start, end, cues)


def _between(sound: np.ndarray, start: float, end: float) -> np.ndarray:
    return sound[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)]


def _pause(sound: np.ndarray, start: float) -> float:
    """The quietest moment in the margins that begin at `start`."""
    energy = np.cumsum(np.square(_between(sound, start, start + 2 * pieces.MARGIN), dtype=np.float64))
    width = round(PAUSE * SAMPLE_RATE)
    return round(start + int(np.argmin(energy[width:] - energy[:-width])) / SAMPLE_RATE + PAUSE / 2, 3)


@functools.cache
def _detector() -> Any:
    import silero_vad

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its weights are TorchScript
        return silero_vad.load_silero_vad()


def _utterances(sound: np.ndarray) -> list[list[Span]]:
    """The stretches of speech, grouped where they follow closely."""
    from silero_vad.utils_vad import get_speech_timestamps_from_probs

    torch.set_num_threads(1)  # the detector's steps are too small to share
    lane = -(-len(sound) // (LANES * CHUNK)) * CHUNK
    padded = torch.from_numpy(np.pad(sound, (LEAD_IN * CHUNK, LANES * lane - len(sound))))
    odds = _detector().audio_forward(padded.unfold(0, LEAD_IN * CHUNK + lane, lane), SAMPLE_RATE)  # [lanes, chunks]
    found = get_speech_timestamps_from_probs(
        odds[:, LEAD_IN:].flatten().tolist()[: -(-len(sound) // CHUNK)],
        speech_pad_ms=200,
        audio_length_samples=len(sound),
    )
    groups: list[list[Span]] = []
    for stretch in found:
        start, end = stretch["start"] / SAMPLE_RATE, stretch["end"] / SAMPLE_RATE
        if not groups or start - groups[-1][-1][1] > UTTERANCE_GAP:
            groups.append([])
        groups[-1].append((start, end))
    return groups


def _snap(start: float, end: float, speech: list[Span]) -> Span:
    """Whisper's times take in the pauses around a sentence, and the detector's do not."""
    inside = [(first, last) for first, last in speech if min(last, end) - max(first, start) > PAUSE]
    return (max(start, inside[0][0]), min(end, inside[-1][1])) if inside else (start, end)


class Whisper:
    def __init__(self, name: str, model_dir: str | None) -> None:
        checkpoint = Checkpoint.find(name, model_dir=model_dir)
        if checkpoint.config.get("model_type") != "whisper":
            raise UserError("{model} is not a Whisper checkpoint.[ Correct {@speech_model}.]", model=name)
        folder = checkpoint.fetch(lambda step: report_to_parent(replace(step, stage="whisper")))
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.name, self.processor = name, WhisperProcessor.from_pretrained(folder)
        self.model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    @torch.inference_mode()
    def write_down(self, sound: np.ndarray) -> list[Cue]:
        """Up to 30 seconds, in whatever language they are."""
        torch.set_num_threads(THREADS)
        seconds = len(sound) / SAMPLE_RATE
        features = self.processor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt")["input_features"]
        generate = functools.partial(
            self.model.generate,
            encoder_outputs=self.model.get_encoder()(features),  # else it is run again to tell the language
            return_timestamps=True,
            force_unique_generate_call=True,
            max_new_tokens=min(MOST_TOKENS, round((seconds + 1) * TOKENS_A_SECOND)),
            task="transcribe" if getattr(self.model.generation_config, "is_multilingual", False) else None,
        )
        cues = list(self._cues(generate()[0].tolist(), seconds))
        text = " ".join(cue.text for cue in cues).encode()
        if len(text) > LOOPING * len(zlib.compress(text)):
            return list(self._cues(generate(no_repeat_ngram_size=4)[0].tolist(), seconds))
        return cues

    def _cues(self, tokens: list[int], seconds: float) -> Iterator[Cue]:
        """Whisper writes a time before and after each sentence, but may leave out the last."""
        zero = self.model.generation_config.no_timestamps_token_id + 1
        start, words = 0.0, []
        for token in [*tokens, zero + math.ceil(seconds / TIMESTAMP_STEP)]:
            if token < zero:
                words.append(token)
                continue
            time = min(seconds, (token - zero) * TIMESTAMP_STEP)
            text = " ".join(printable(self.processor.decode(words, skip_special_tokens=True)).split())
            if start < seconds and any(map(str.isalnum, text)):
                yield Cue(start, time, text)
            start, words = time, []


_load = functools.lru_cache(1)(Whisper)
