"""Qwen2-VL: any resolution, frames in pairs, and positions along time, height and width."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from qwen_vl_utils import vision_process as qwen
from torch import Tensor
from transformers import vision_utils

from ..errors import UserError
from ..media.fit import budget
from ..media.source import Media, View
from ..placement.footprint import VideoCost
from .base import Batch, Family, Put, batch_groups, in_batches

NARROWEST_FRAME = 15 * 8  # the tokens of a 16:9 frame that is within qwen.VIDEO_MIN_TOKEN_NUM


class Qwen2VL(Family):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_vl",)
    vision = ("model.visual",)
    vision_blocks = "model.visual.blocks"
    decoder = "model.language_model"
    windowed_tower = True
    vllm_can = ("run", "pipeline", "video", "whole towers")
    renames: ClassVar[dict[str, str]] = {
        "visual": "model.visual",
        "language_model": "model.language_model",
        **{
            f"model.{name}": f"model.language_model.{name}" for name in ("embed_tokens", "layers", "norm", "rotary_emb")
        },
    }

    def __init__(self, *checkpoints: Any) -> None:
        super().__init__(*checkpoints)
        self.vision_config = self.config.vision_config
        self.side = (
            self.vision_config.patch_size * self.vision_config.spatial_merge_size
        )  # of the square that makes one token
        self.pair = self.vision_config.temporal_patch_size
        self.pixels_per_token = self.side**2
        self.patches_per_token = self.vision_config.spatial_merge_size**2
        self.least_pixels = qwen.IMAGE_MIN_TOKEN_NUM * self.side**2  # of a picture, until the processor tells

    def open(self, folders: list[Path], trust_remote_code: bool) -> None:
        super().open(folders, trust_remote_code)
        self.least_pixels = self.processor.image_processor.size.get("shortest_edge") or self.least_pixels
        tower = (self.vision_config.patch_size, self.vision_config.spatial_merge_size, self.pair)
        for part in (self.processor.image_processor, self.processor.video_processor):
            if (part.patch_size, part.merge_size, part.temporal_patch_size) != tower:
                raise UserError(
                    "The processor of {model} cuts pictures into other patches than its vision tower takes. "
                    "Replace its processor's files by those of the model that it was trained from.",
                    model=self.name,
                )

    def vision_bytes(self, item: int) -> int:
        """Pixels stay alive throughout. Rotary positions are applied in float32, to queries and keys at once."""
        width, inner = self.tower_sizes()
        pixels = 3 * self.pair * self.vision_config.patch_size**2 * item
        rotary = 2 * (width // self.vision_config.num_heads) * 4 + 16
        attention = 6 * width * item + (4 if item == 4 else 6) * width * 4
        feed_forward = (4 * width + 3 * inner) * item
        features = self.feature_depth * self.text.hidden_size * item
        patches = self.vision_config.spatial_merge_size**2
        return int(patches * (pixels + rotary) + features + max(patches * max(attention, feed_forward), features))

    def tower_sizes(self) -> tuple[int, int]:
        return self.vision_config.embed_dim, int(self.vision_config.embed_dim * self.vision_config.mlp_ratio)

    @property
    def tower_cuts(self) -> tuple[int, ...]:
        return self.vision_config.num_heads, *self.tower_sizes()

    @property
    def frame_group(self) -> int:
        return int(self.pair)

    @property
    def video_cost(self) -> VideoCost:
        most, least = (tokens / self.pair for tokens in (qwen.VIDEO_MAX_TOKEN_NUM, NARROWEST_FRAME))
        return VideoCost(qwen.FPS, qwen.FPS_MAX_FRAMES, most, least, self.tokens_between_frames)

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        most = min(bounds.tokens, bounds.picture_tokens, (bounds.pixels or 10**12) // self.pixels_per_token)
        if media.source.kind == "image":
            width, height, tokens = self._resize(media, most)
            return View(media, "image", width, height, tokens)
        # Qwen's rule: first give up resolution, as far as VIDEO_MIN_TOKEN_NUM, and then frames.
        count = budget.wanted_frames(media, bounds, qwen.FPS, qwen.FPS_MAX_FRAMES)
        each = max(bounds.tokens // max(1, count // self.pair), min(qwen.VIDEO_MIN_TOKEN_NUM, bounds.tokens // 8))
        width, height, tokens = self._resize(media, min(each, most, qwen.VIDEO_MAX_TOKEN_NUM))
        frames = budget.spread(media, min(count, max(1, bounds.tokens // tokens) * self.pair), self.pair)
        return View(media, "video", width, height, tokens * math.ceil(len(frames) / self.pair), frames)

    def _resize(self, media: Media, tokens: int) -> tuple[int, int, int]:
        """A strip that is too thin for Qwen, or for so few tokens, is made thicker."""
        tokens = max(tokens, 1)
        ratio, (width, height) = min(qwen.MAX_RATIO, tokens), (media.source.width, media.source.height)
        width, height = max(width, math.ceil(height / ratio)), max(height, math.ceil(width / ratio))
        asked, least = media.attachment.sampling, min(tokens // 4, qwen.IMAGE_MIN_TOKEN_NUM) * self.side**2
        if media.source.kind == "image" and not (asked.size or asked.min_pixels):
            least = min(tokens // 2 * self.side**2, self.least_pixels)
        height, width = qwen.smart_resize(height, width, self.side, least, tokens * self.side**2)
        rows, columns = max(1, height // self.side), max(1, width // self.side)
        rows, columns = min(rows, tokens), min(columns, tokens // min(rows, tokens))
        return columns * self.side, rows * self.side, rows * columns

    def placeholder(self, view: View) -> str:
        token = str(self.processor.image_token if view.kind == "image" else self.processor.video_token)
        return self._between_marks(token) if self._is_in_pieces(view) else token

    def markup(self, view: View) -> str:
        """The model assumes an even rate. So each uneven frame is a clip of its own, after its time."""
        if not self._is_in_pieces(view):
            return self.placeholder(view)
        return "".join(f"Frame at {time:.1f} s:{self.placeholder(view)}" for time in view.timestamps)

    def _is_in_pieces(self, view: View) -> bool:
        return view.is_uneven and view.kind == "video"

    def _between_marks(self, token: str) -> str:
        marks = [self.config.vision_start_token_id, self.config.vision_end_token_id]
        return token.join(self.tokenizer.convert_ids_to_tokens(marks))

    @property
    def feature_ids(self) -> set[int]:
        return {self.processor.image_token_id, self.processor.video_token_id}

    def positions(self, model: Any, ids: list[int], views: list[View]) -> Tensor:
        """Worked out for each prompt. The model's own `rope_deltas` would belong to whoever asked last."""
        tokens = torch.tensor([ids])
        kinds = (tokens == self.processor.image_token_id) + 2 * (tokens == self.processor.video_token_id)
        views = [piece for view in views for piece in self._pieces(view)]
        grids = {
            f"{kind}_grid_thw": torch.tensor(found)
            for kind in ("image", "video")
            if (found := [self._grid(view) for view in views if view.kind == kind])
        }
        timing = self.timing([view for view in views if view.kind == "video"])
        return model.model.get_rope_index(tokens, kinds, **grids, **timing)[0]

    def _pieces(self, view: View) -> list[View]:
        return [replace(view, frames=(frame,)) for frame in view.frames] if self._is_in_pieces(view) else [view]

    def timing(self, videos: list[View]) -> dict[str, Any]:
        return {}

    def _grid(self, view: View) -> list[int]:
        patch = self.vision_config.patch_size
        return [max(1, math.ceil(view.length / self.pair)), view.height // patch, view.width // patch]

    def batches(self, view: View, frames: Iterator[Image.Image], tokens: int) -> Iterator[Batch]:
        """The tower attends within one pair of frames at a time, so batches change nothing."""
        options = {"do_resize": False, "return_tensors": "pt"}
        if view.kind == "image":
            found = self.processor.image_processor(list(frames), **options)
            yield {"pixels": found["pixel_values"], "grid": found["image_grid_thw"]}
            return
        pairs = self._grid(view)[0]
        for batch in in_batches(frames, self.pair * batch_groups(pairs, tokens // (view.tokens // pairs))):
            clip = np.array(batch + batch[-1:] * (-len(batch) % self.pair)).transpose(0, 3, 1, 2)
            found = self.processor.video_processor(
                [torch.from_numpy(clip)], do_sample_frames=False, input_data_format="channels_first", **options
            )
            yield {"pixels": found["pixel_values_videos"], "grid": found["video_grid_thw"]}

    def batch_tokens(self, batch: Batch) -> int | None:
        return int(len(batch["pixels"]) // self.vision_config.spatial_merge_size**2)

    def encode(self, tower: dict[str, Any], batch: Batch, put: Put) -> Tensor:
        """The grid stays on the host, where the blocks can read it without waiting for the card."""
        visual = tower["model.visual"]
        output = visual(
            put(batch["pixels"].to(visual.dtype)), batch["grid"], **self.geometry(visual, batch["grid"], put)
        )
        deep = getattr(output, "deepstack_features", None)
        return torch.cat([output.pooler_output, *deep], dim=-1) if deep else output.pooler_output

    def geometry(self, visual: Any, grid: Tensor, put: Put) -> dict[str, Tensor]:
        """What the tower would work out from the grid, and then copy to the card with a wait."""
        return {"position_ids": put(vision_utils.get_vision_position_ids(grid, self.vision_config.spatial_merge_size))}
