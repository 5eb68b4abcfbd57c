"""InstructBLIP: BLIP-2 whose Q-Former reads the prompt too, so a picture's features change with every question."""

from collections.abc import Iterator

import torch
from PIL import Image

from ..conversation import Message
from ..media.source import View
from .base import BREAK, Batch
from .blip2 import Blip2
from .blip2_t5 import Blip2T5


class InstructBlip(Blip2):
    model_types = ("instructblip",)
    vllm_can = ()

    def qformer_rows(self) -> int:
        return int(self.least_picture + self.config.qformer_config.max_position_embeddings)

    def render(self, messages: list[Message[View]]) -> str:
        """It was trained on bare instructions. Only a dialogue needs BLIP-2's form."""
        return messages[0].text.strip() if len(messages) == 1 else super().render(messages)

    def detail(self, messages: list[Message[View]]) -> str:
        return self.render(messages).replace(BREAK, "")

    def batches(self, view: View, frames: Iterator[Image.Image], tokens: int) -> Iterator[Batch]:
        """The Q-Former gets the end of a prompt that is too long for it, since the question is there."""
        first, *ids = self.processor.qformer_tokenizer(view.detail, split_special_tokens=True, verbose=False).input_ids
        kept = ids[1 - self.config.qformer_config.max_position_embeddings :]
        yield {"pixels": self.pixels(frames), "input_ids": torch.tensor([[first, *kept]])}


class InstructBlipT5(InstructBlip, Blip2T5):
    pass
