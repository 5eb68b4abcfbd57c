"""Text-only chat models: Qwen1.5 and Qwen2, Llama, and Command R."""

from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from ..conversation import Message
from ..errors import UserError
from ..media.source import View
from .base import Family


class TextOnly(Family):
    model_types = ("qwen2", "llama", "cohere")
    auto_class = "AutoModelForCausalLM"
    sees = "nothing"

    def open(self, folders: list[Path], trust_remote_code: bool) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0], trust_remote_code=trust_remote_code)
        self.processor = self.tokenizer
        if not self.tokenizer.chat_template:
            raise UserError("{model} has no chat template. Choose its Instruct or Chat variant.", model=self.name)

    def render(self, messages: list[Message[View]]) -> str:
        return self.apply_template([self.turn(message, message.text) for message in messages])

    def logits(self, model: Any, hidden: Tensor) -> Tensor:
        logits = super().logits(model, hidden)
        return logits.mul_(scale) if (scale := getattr(self.text, "logit_scale", None)) else logits
