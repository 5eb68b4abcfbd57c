"""SmolVLM2: every frame, and every tile of a large picture, is one square and the same number of tokens."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

from ..media.fit import budget
from ..media.source import Media, View, shrink
from ..placement.footprint import VideoCost
from .base import Batch, Family, Put, batch_groups, in_batches

FPS, MOST_FRAMES = 1.0, 64  # as it was trained


class SmolVLM(Family):
    model_types: ClassVar[tuple[str, ...]] = ("smolvlm",)
    vision = ("model.vision_model", "model.connector")
    vision_blocks = "model.vision_model.encoder.layers"
    decoder = "model.text_model"
    vllm_can = ("run",)
    tokens_between_frames = 13  # "Frame from 12:34:", and the marks around a picture

    def __init__(self, *checkpoints: Any) -> None:
        super().__init__(*checkpoints)
        self.vision_config = self.config.vision_config
        self.side = self.vision_config.image_size
        self.least_picture = (self.side // self.vision_config.patch_size // self.config.scale_factor) ** 2
        self.patches_per_token = self.config.scale_factor**2

    def vision_bytes(self, item: int) -> int:
        width, inner = self.vision_config.hidden_size, self.vision_config.intermediate_size
        patch = (3 * self.vision_config.patch_size**2 + 2 * width + max(3 * width + 2 * inner, 7 * width)) * item + 32
        return int(self.config.scale_factor**2 * patch + self.text.hidden_size * item)

    @property
    def video_cost(self) -> VideoCost:
        return VideoCost(FPS, MOST_FRAMES, self.least_picture, self.least_picture, self.tokens_between_frames)

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        source, squares = media.source, max(1, bounds.tokens // self.least_picture)
        if source.kind == "video":
            frames = budget.spread(media, min(squares, budget.wanted_frames(media, bounds, FPS, MOST_FRAMES)))
            width, height = shrink(source.width, source.height, bounds.pixels, self.side)
            return View(media, "video", width, height, len(frames) * self.least_picture, frames)
        # A picture is tiled only as far as it has the pixels to fill the tiles.
        edge = self.processor.image_processor.size["longest_edge"]
        while True:
            width, height = shrink(source.width, source.height, bounds.pixels, edge)
            rows, columns = self._tiles(width, height)
            if not rows or (rows * columns < squares and rows * columns * self.side**2 <= (bounds.pixels or math.inf)):
                return View(media, "image", width, height, (rows * columns + 1) * self.least_picture)
            edge = (max(rows, columns) - 1) * self.side

    def _tiling(self, width: int, height: int) -> dict[str, Any]:
        across = math.ceil(max(width, height) / self.side)
        if across == 1 or not self.processor.image_processor.do_image_splitting:
            return {"do_image_splitting": False}
        return {"do_image_splitting": True, "size": {"longest_edge": across * self.side}}

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        _, *tiles = self.processor.image_processor.get_number_of_image_patches(
            height, width, self._tiling(width, height)
        )
        return tiles[0], tiles[1]

    def placeholder(self, view: View) -> str:
        return str(self.processor.image_token if view.kind == "image" else self.processor.video_token)

    def markup(self, view: View) -> str:
        processor = self.processor
        tokens = (processor.fake_image_token, processor.image_token, processor.global_image_token)
        if view.kind == "image":
            return str(get_image_prompt_string(*self._tiles(view.width, view.height), 1, *tokens))
        timing = SimpleNamespace(fps=FPS, timestamps=view.timestamps, duration=view.media.source.duration)
        text = processor.replace_video_token({"video_metadata": [timing]}, 0)
        return str(text.replace(processor.image_token * processor.image_seq_len, processor.image_token))

    @property
    def feature_ids(self) -> set[int]:
        return {self.processor.image_token_id}

    def batches(self, view: View, frames: Iterator[Image.Image], tokens: int) -> Iterator[Batch]:
        size = batch_groups(view.tokens // self.least_picture, tokens // self.least_picture)
        if view.kind == "image":
            tiling = self._tiling(view.width, view.height)
            squares = self.processor.image_processor([list(frames)], return_tensors="pt", **tiling)["pixel_values"][0]
            yield from ({"pixels": batch} for batch in squares.split(size))
            return
        for batch in in_batches(frames, size):
            clip = torch.from_numpy(np.array(batch).transpose(0, 3, 1, 2))
            found = self.processor.video_processor(
                [clip], do_sample_frames=False, input_data_format="channels_first", return_tensors="pt"
            )
            yield {"pixels": found["pixel_values"][0]}

    def batch_tokens(self, batch: Batch) -> int | None:
        return len(batch["pixels"]) * self.least_picture

    def encode(self, tower: dict[str, Any], batch: Batch, put: Put) -> Tensor:
        """No square is padded, so the model's search for padding, which waits for the card, is passed by."""
        vision, pixels = tower["model.vision_model"], batch["pixels"]
        patches = self.side // self.vision_config.patch_size
        mask = put(torch.ones(len(pixels), patches, patches, dtype=torch.bool))
        hidden = vision(put(pixels.to(vision.dtype)), patch_attention_mask=mask).last_hidden_state
        return tower["model.connector"](hidden).flatten(0, 1)
