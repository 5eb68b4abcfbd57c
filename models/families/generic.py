"""Any model that transformers can generate with. Its own processor makes the inputs, and says what media cost."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from ..conversation import Message, Request
from ..errors import UserError, gist
from ..media.fit import budget
from ..media.source import Media, View, shrink
from ..notes import Note, Text
from ..results import Kind
from ..utils.lru import Lru
from .base import BREAK, Batch, Family
from .generic_anatomy import FPS, PATCHES_PER_TOKEN, USUAL_FRAMES, GenericAnatomy, first_of

EDGES = {"image": (4096, 56), "video": (1280, 224)}  # the most and the least that a longer edge is scaled to
TRIAL_SIDE, TRIAL_TEXT = 224, "What is this?"
COLOURS = ("red", "navy", "yellow", "green")
TILING = ("do_image_splitting", "crop_to_patches")  # the processors' names for one switch
TIME_TOKENS = 4  # spare for each frame: a later time may take more tokens to write than the one that was measured


class Clip(NamedTuple):
    """What the processor is given of one attachment. With no timing, its frames go in as pictures."""

    frames: list[Image.Image]
    timing: VideoMetadata | None = None


class Size(NamedTuple):
    features: int  # tokens that features replace
    tokens: int  # with the text around them
    patches: int  # in the vision tower


class Generic(GenericAnatomy, Family):
    takes_video = False
    tells_times = False  # some processors write them out, and others pass them over
    mark = ""  # what stands for a picture where there is no chat template
    nests_pictures = True  # in a list for each conversation, as most processors want them
    tiles = True  # if the processor does

    # Loading.

    def open(self, folders: list[Path], trust_remote_code: bool) -> None:
        if self.sees == "nothing":
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0], trust_remote_code=trust_remote_code)
            self.processor = self.tokenizer
        else:
            super().open(folders, trust_remote_code)
            self.processor.chat_template = self.processor.chat_template or self.tokenizer.chat_template
        self.tokenizer.add_tokens([transformers.AddedToken(BREAK, special=True, normalized=False)])
        self._sizes: Lru[Size] = Lru(1024)
        if self.sees != "nothing":
            self._try_processor()

    def _try_processor(self) -> None:
        if self.processor is self.tokenizer:
            raise self.cannot_run(Text("it has no processor for pictures"))
        if not self.processor.chat_template:
            self.sees = "one picture"
        marks, nests = ("", str(getattr(self.processor, "image_token", ""))), bool(self.processor.chat_template)
        for self.mark, self.nests_pictures in itertools.product(marks, (nests, not nests)):  # until it takes one way
            with contextlib.suppress(UserError):
                self._measure("image", TRIAL_SIDE, TRIAL_SIDE, 1)
                break
        else:
            self.mark, self.nests_pictures = "", nests
        picture = self._measure("image", TRIAL_SIDE, TRIAL_SIDE, 1)
        if not picture.patches or (self.processor.chat_template and picture.tokens <= 0):
            raise self.cannot_run(Text("its chat template or its processor leaves pictures out"))
        if not picture.features:  # so a second picture would have no place of its own
            self.sees = "one picture"
        if self.sees != "one picture" and hasattr(self.processor, "video_processor"):
            with contextlib.suppress(UserError):
                video = self._measure("video", TRIAL_SIDE, TRIAL_SIDE, 2 * self.frame_group)
                self.takes_video = video.features > 0 and video.patches > 0

    def load(self, folders: list[Path], **options: Any) -> Any:
        """A buffer that lies between the parts goes with the first of them."""
        places = options["device_map"]
        for name, _ in self.skeleton.named_buffers():
            if not any(name.startswith(f"{part}.") for part in places):
                places[name] = next(iter(places.values()))
        return super().load(folders, **options)

    @property
    def prompt_has_prefix(self) -> bool:
        return bool(self.processor.chat_template) and not self.config.is_encoder_decoder

    def request_notes(self, request: Request) -> list[Note]:
        plain = [
            Note("This model has no chat template, so it was given the conversation as plain text.", "no_chat_template")
        ]
        return super().request_notes(request) + ([] if self.processor.chat_template else plain)

    # What media cost.

    @property
    def frame_group(self) -> int:
        return first_of(getattr(self.processor, "video_processor", None), "temporal_patch_size", default=1)

    @functools.cached_property
    def feature_ids(self) -> set[int]:
        names = ("image_token_id", "video_token_id")
        found = (getattr(owner, name, None) for owner in (self.config, self.processor) for name in names)
        return {token for token in found if isinstance(token, int)}

    def blank(self, kind: Kind, width: int, height: int, count: int) -> list[Message[Clip]]:
        """A question about frames that each have one colour."""
        timing = VideoMetadata(count, FPS, width, height, count / FPS, frames_indices=list(range(count)))
        frames = [Image.new("RGB", (width, height), COLOURS[number % len(COLOURS)]) for number in range(count)]
        clip = Clip(frames, timing if kind == "video" else None)
        return [Message("user", (clip, TRIAL_TEXT))]

    def untiled(self) -> Self | None:
        """The family with each picture in one piece, if its processor would otherwise cut tiles."""
        if not self._tiling:
            return None
        family = copy.copy(self)
        family.tiles = False
        return family

    @property
    def _tiling(self) -> list[str]:
        return [name for name in TILING if hasattr(getattr(self.processor, "image_processor", None), name)]

    def _measure(self, kind: Kind, width: int, height: int, count: int) -> Size:
        if size := self._sizes.get(key := (kind, width, height, count, self.tiles)):
            return size
        inputs, _ = self.inputs(self.blank(kind, width, height, count))
        ids = inputs["input_ids"][0].tolist()
        values = sum(tensor.numel() for tensor in _tensors(list(inputs.values())) if tensor.is_floating_point())
        around = len(self.text_ids([Message("user", (TRIAL_TEXT,))]))
        features = sum(token in self.feature_ids for token in ids)
        self._sizes.put(key, size := Size(features, len(ids) - around, math.ceil(values / self.patch_values)))
        return size

    def _size(self, kind: Kind, width: int, height: int, count: int) -> Size:
        """A long video's follows from those of two short ones."""
        if kind == "image" or not self.takes_video:
            return Size(*(count * value for value in self._measure("image", width, height, 1)))
        step = max(2, self.frame_group)
        short, long = (self._measure("video", width, height, frames) for frames in (step, 2 * step))
        steps = math.ceil(count / self.frame_group) * self.frame_group / step - 1
        return Size(*(math.ceil(a + (b - a) * steps) for a, b in zip(short, long, strict=True)))

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        """It gives up size where that saves tokens, and then frames."""
        source, count = media.source, 1
        kind = "image" if self.sees == "one picture" else source.kind
        if kind == "video":
            usual = first_of(getattr(self.processor, "video_processor", None), "num_frames", default=USUAL_FRAMES)
            count = budget.wanted_frames(media, bounds, FPS, bounds.frames or usual)
        most, least = EDGES[kind]
        size = smaller = shrink(source.width, source.height, bounds.pixels, most)

        def tokens(size: tuple[int, int], count: int) -> int:
            return self._size(kind, *size, count).features

        while tokens(size, count) > bounds.tokens and max(smaller) > least:
            smaller = shrink(source.width, source.height, None, max(least, max(smaller) * 3 // 4))
            size = smaller if tokens(smaller, count) < tokens(size, count) else size
        while count > self.frame_group and tokens(size, count) > bounds.tokens:
            count -= 1
        frames = budget.spread(media, count, self.frame_group) if source.kind == "video" else ()
        return View(media, kind, *size, tokens(size, len(frames) or 1), frames)

    def _size_of(self, view: View) -> Size:
        size = self._size(view.kind, view.width, view.height, view.length or 1)
        return size._replace(tokens=size.tokens + TIME_TOKENS * len(view.frames))

    def cost(self, view: View) -> int:
        """A view costs its tokens, or its share of the plan's room for the tower's work if that is more."""
        size = self._size_of(view)
        return max(size.tokens, math.ceil(size.patches / PATCHES_PER_TOKEN), 1)

    def tokens(self, messages: list[Message[View]]) -> tuple[list[int], list[bool]]:
        """Gives as many tokens as the prompt will have. The real ones come from `inputs`, which needs the frames."""
        media = sum(self._size_of(view).tokens for message in messages for view in message.attachments)
        ids = self.text_ids([message.convert(lambda _: ()) for message in messages]) + [0] * media
        return ids, [False] * len(ids)

    # The model's inputs.

    def clip(self, view: View, frames: list[Image.Image]) -> Clip:
        """A processor takes a frame's time to be its number over the rate. If that is untrue, it gets milliseconds."""
        if view.kind == "image" or not self.takes_video:
            return Clip(frames)
        source, numbers = view.media.source, [frame for frame in view.frames for _ in range(view.repeat)]
        total, rate = len(source.times), round(len(source.times) / source.duration, 6)
        if any(abs(number / rate - source.times[number]) > 1e-3 for number in numbers):
            total, rate = round(source.duration * 1000), 1000
            numbers = [round(source.times[number] * 1000) for number in numbers]
        timing = VideoMetadata(total, rate, view.width, view.height, source.duration, frames_indices=numbers)
        return Clip(frames, timing)

    def _prompt(self, messages: list[Message[Clip]]) -> tuple[str, dict[str, bool]]:
        """The text, and the tokenizer's option for it, as transformers' `apply_chat_template` sets that."""
        if not self.processor.chat_template:
            pictures = sum(len(message.attachments) for message in messages)
            return self.mark * pictures + "\n".join(message.text for message in messages), {}
        if self.sees == "nothing":
            text = self.apply_template([self.turn(message, message.text) for message in messages])
            return text, {"add_special_tokens": False}
        text = self.apply_template([self.turn(m, list(_content(m))) for m in messages])
        has_start = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
        return text, {"add_special_tokens": False} if has_start else {}

    def text_ids(self, messages: list[Message[Clip]]) -> list[int]:
        text, options = self._prompt(messages)
        gap = self.tokenizer.convert_tokens_to_ids(BREAK)
        return [token for token in self.tokenizer(text, verbose=False, **options)["input_ids"] if token != gap]

    def unexpanded_ids(self, messages: list[Message[View]]) -> list[int]:
        """The prompt's tokens with one mark for each picture or video, which takes no frames to find."""

        def without_frames(view: View) -> list[Clip]:
            return [self.clip(view, [Image.Image()] * (view.length or 1))]

        return self.text_ids([message.convert(without_frames) for message in messages])

    def inputs(self, messages: list[Message[Clip]]) -> tuple[Batch, dict[str, list[int]]]:
        """What `generate` takes. Also each picture's and each video's feature tokens, if the processor tells them."""
        if self.sees == "nothing":
            ids = torch.tensor([self.text_ids(messages)])
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, {}
        clips = [clip for message in messages for clip in message.attachments]
        text, for_tokenizer = self._prompt(messages)
        options: dict[str, Any] = {"return_tensors": "pt", **for_tokenizer}
        if pictures := [frame for clip in clips if not clip.timing for frame in clip.frames]:
            options["images"] = [pictures] if self.nests_pictures else pictures
            options |= {} if self.tiles else dict.fromkeys(self._tiling, False)
        if videos := [clip for clip in clips if clip.timing]:
            options["videos"] = [[np.array(clip.frames) for clip in videos]]
            options |= {"video_metadata": [clip.timing for clip in videos], "do_sample_frames": False}
        if clips and type(self.processor).__call__ is transformers.ProcessorMixin.__call__:
            options["return_text_replacement_offsets"] = True
        try:
            inputs = dict(self.processor(text=[text], **options))
            ids = inputs["input_ids"]
        except Exception as error:  # each processor refuses in its own way
            raise UserError("The model's processor refused the conversation ({cause}).", cause=gist(error)) from None
        counts: dict[str, list[int]] = {}
        for found in (inputs.pop("text_replacement_offsets", None) or [[]])[0]:
            count = sum(token in self.feature_ids for token in self.tokenize(found["replacement"]))
            counts.setdefault(found["type"], []).append(count)
        inputs.pop("video_metadata", None)
        if not (kept := ids[0] != self.tokenizer.convert_tokens_to_ids(BREAK)).all():
            by_token = [name for name, value in inputs.items() if getattr(value, "shape", ())[:2] == ids.shape]
            inputs |= {name: inputs[name][:, kept] for name in by_token}
        return inputs, counts

    def as_shown(self, views: list[View], ids: list[int], counts: dict[str, list[int]]) -> list[View]:
        """The views with the tokens that they really took: a picture may take fewer among others than alone."""
        if len(views) == 1:
            return [replace(views[0], tokens=sum(token in self.feature_ids for token in ids))]
        left, shown = {kind: iter(found) for kind, found in counts.items()}, []
        for view in views:
            kind, pieces = (view.kind, 1) if self.takes_video else ("image", view.length or 1)
            tokens = sum(next(left[kind], 0) for _ in range(pieces)) if kind in left else view.tokens
            shown.append(replace(view, tokens=tokens))
        return shown

    def media_notes(self, views: list[View]) -> list[Note]:
        untiled: list[Note] = (
            [] if self.tiles else [Note("Pictures were shown whole, not in tiles, to fit the context.", "no_tiles")]
        )
        return untiled + [
            Note(
                "This model takes no video, so the frames of '{name}' were shown as pictures.",
                "frames_as_pictures",
                name=name,
            )
            for name in (view.media.attachment.name for view in views if view.kind == "video" and not self.takes_video)
        ]


def _content(message: Message[Clip]) -> Iterator[dict[str, str]]:
    for part in message.parts:
        if isinstance(part, str):
            yield {"type": "text", "text": part}
        else:
            yield from [{"type": "video"}] if part.timing else ({"type": "image"} for _ in part.frames)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for item in value if isinstance(value, list | tuple) else ():
        yield from _tensors(item)
