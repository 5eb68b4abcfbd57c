"""Ziya-BLIP2: a checkpoint with BLIP-2's vision side alone, and a LLaMA from a second one. None of its code runs."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.blip_2 import modeling_blip_2 as blip

from ..conversation import Message
from ..errors import UserError
from ..media.source import View
from .anatomy import config_of
from .blip2 import Blip2
from .pretrained import load_whole

INNER = "language_model."


class VisionSide(blip.Blip2PreTrainedModel):
    """Stock BLIP-2 would make up a random language model for the one that the checkpoint does not hold."""

    _keep_in_fp32_modules = blip.Blip2ForConditionalGeneration._keep_in_fp32_modules

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = blip.Blip2VisionModel._from_config(config.vision_config)
        self.query_tokens = nn.Parameter(torch.zeros(1, config.num_query_tokens, config.qformer_config.hidden_size))
        self.qformer = blip.Blip2QFormerModel._from_config(config.qformer_config)
        self.language_projection = nn.Linear(config.qformer_config.hidden_size, config.text_config.hidden_size)
        self.post_init()


class Ziya(Blip2):
    text_prefix = INNER
    vllm_can = ()

    @classmethod
    def accepts(cls, config: dict[str, Any]) -> bool:
        return super().accepts(config) and ("Ziya" in str(config.get("architectures")) or "human_name" in config)

    def read_config(self) -> Any:
        """Reads the config. Ziya can be planned without its language model, since its own config describes one."""
        config = config_of(self.checkpoint)
        if self.language_model:
            own, given = config.text_config, config_of(self.language_model)
            for key in ("model_type", "hidden_size"):
                if getattr(own, key) != getattr(given, key, None):
                    raise UserError(
                        "{model} needs a language model whose {key} is {needed}, and {language_model} has {found}.[ "
                        "Correct {@language_model}.]",
                        model=self.name,
                        key=key,
                        needed=getattr(own, key),
                        language_model=self.language_model.name,
                        found=getattr(given, key, None),
                    )
            config.text_config = given
        return config

    def check_loadable(self) -> None:
        if not self.language_model:
            raise UserError(
                "{model} holds only the vision side.[ Name its LLaMA with {@language_model}.]", model=self.name
            )

    def open(self, folders: list[Path], trust_remote_code: bool) -> None:
        side = self.config.vision_config.image_size
        pictures = transformers.BlipImageProcessor(size={"height": side, "width": side})  # CLIP's mean and deviation
        self.processor = SimpleNamespace(image_processor=pictures)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folders[1], trust_remote_code=trust_remote_code)

    def load(self, folders: list[Path], **options: Any) -> Any:
        places = options.pop("device_map")
        quantization: dict[str, Any] = {
            name: options.pop(name) for name in ("quantization_config", "config", "state_dict") if name in options
        }
        outer = {name: place for name, place in places.items() if not name.startswith(INNER)}
        inner = {name.removeprefix(INNER): place for name, place in places.items() if name not in outer}
        config = copy.deepcopy(self.config)
        model = load_whole(VisionSide, folders[0], self.name, exactly=True, config=config, device_map=outer, **options)
        options |= {"device_map": inner, **quantization}
        language = load_whole(transformers.AutoModelForCausalLM, folders[1], self.text_checkpoint.name, **options)
        model.language_model, model.get_input_embeddings = language, language.get_input_embeddings
        model.unused_weights = [INNER + name for name in language.unused_weights]
        return model

    def render(self, messages: list[Message[View]]) -> str:
        human, bot = getattr(self.config, "human_name", "<human>"), getattr(self.config, "assistant_name", "<bot>")
        names = {"system": "", "user": f"{human}:", "assistant": f"{bot}:"}
        return "\n".join([*(names[message.role] + message.text.strip() for message in messages), names["assistant"]])

    def around_picture(self, messages: list[Message[View]]) -> tuple[list[int], list[int]]:
        prefix = self.tokenize(getattr(self.config, "prompt_prefix", None) or "")
        return self.enclosed(prefix), self.tokenize(self.render(messages) + self.prefix)
