"""Qwen3-VL: each pair of frames follows its time, written out, and the first layers get features of their own."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import vision_utils

from ..media.source import View
from .base import ModelInput, Put
from .qwen_vl import Qwen2VL


class Qwen3VL(Qwen2VL):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl",)
    vllm_tool_parser: ClassVar[str] = "hermes"
    vllm_reasoning_parser = "qwen3"
    has_deep_features: ClassVar[bool] = True
    tokens_between_frames = 5.5  # each pair has a time such as <1234.5 seconds>, and a mark before and after it

    def __init__(self, *checkpoints: Any) -> None:
        super().__init__(*checkpoints)
        if self.has_deep_features:
            self.feature_depth = 1 + len(self.vision_config.deepstack_visual_indexes)

    def tower_sizes(self) -> tuple[int, int]:
        return self.vision_config.hidden_size, self.vision_config.intermediate_size

    def vision_bytes(self, item: int) -> int:
        """Each patch's interpolated position stays alive too, in float32, with the four taps that made it."""
        sizes = self.vision_config
        return super().vision_bytes(item) + int(sizes.spatial_merge_size**2 * (4 * sizes.hidden_size + 4 * 12))

    def placeholder(self, view: View) -> str:
        return self._between_marks(super().placeholder(view))

    def _is_in_pieces(self, view: View) -> bool:
        return False  # its own markup has the times

    def markup(self, view: View) -> str:
        if view.kind == "image":
            return self.placeholder(view)
        times = [time for time in view.timestamps for _ in range(view.repeat)]
        merge = self.vision_config.spatial_merge_size
        video = {
            "video_grid_thw": torch.tensor([[self._grid(view)[0], merge, merge]]),  # one token for each pair
            "video_metadata": [SimpleNamespace(fps=1, frames_indices=times)],
        }
        return str(self.processor.replace_video_token(video, 0))

    def geometry(self, visual: Any, grid: Tensor, put: Put) -> dict[str, Tensor]:
        how = (visual.interpolation_mode, visual.interpolation_align_corners, self.vision_config.spatial_merge_size)
        taps, weights = vision_utils.get_vision_interpolation_indices_and_weights(grid, visual.num_grid_per_side, *how)
        return super().geometry(visual, grid, put) | {"interp_indices": put(taps), "interp_weights": put(weights)}

    def prefill(self, model: Any, chunk: ModelInput) -> Tensor:
        """The model's own way of adding the deep features goes through a mask, which waits for the card."""

        def add(features: Tensor, _layer: Any, _inputs: Any, hidden: Tensor) -> Tensor:
            return hidden + chunk.send(features, hidden.device)

        with contextlib.ExitStack() as hooks:
            layers = model.get_submodule(self.decoder).layers
            for layer, features in zip(layers, () if chunk.deep is None else chunk.deep, strict=False):
                hooks.enter_context(layer.register_forward_hook(functools.partial(add, features)))
            return super().prefill(model, chunk)
