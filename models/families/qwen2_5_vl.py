"""Qwen2.5-VL: a tower that attends within windows, and a time axis that counts real seconds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import vision_utils

from ..media.selection import span_seconds
from ..media.source import View
from .base import Put
from .qwen_vl import Qwen2VL


class Qwen25VL(Qwen2VL):
    model_types = ("qwen2_5_vl",)
    vllm_tool_parser = "hermes"
    knows_qwen_tools = True

    def tower_sizes(self) -> tuple[int, int]:
        return self.vision_config.hidden_size, self.vision_config.intermediate_size

    def timing(self, videos: list[View]) -> dict[str, Any]:
        return {"second_per_grid_ts": [torch.tensor(self._seconds_per_pair(view)) for view in videos]}

    def _seconds_per_pair(self, view: View) -> float | list[float]:
        """The model multiplies this by each pair's number. Frames that lie unevenly get one value for each pair."""
        times = np.array(view.timestamps) - view.timestamps[0]
        step = span_seconds(view.media) / len(times)
        if np.abs(times - np.linspace(0, times[-1], len(times))).max() <= step:
            return round(self.pair * step, 6)
        return [float(time) / max(number, 1) for number, time in enumerate(times[:: self.pair])]

    def geometry(self, visual: Any, grid: Tensor, put: Put) -> dict[str, Tensor]:
        sizes = (self.vision_config.spatial_merge_size, self.vision_config.window_size, self.vision_config.patch_size)
        order, ends = vision_utils.get_vision_window_index(grid, *sizes)
        return super().geometry(visual, grid, put) | {"window_index": put(order), "cu_window_seqlens": ends}
