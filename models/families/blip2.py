"""BLIP-2 with a decoder-only language model: one picture, as a few dozen query tokens before the text."""

from collections.abc import Iterator
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from ..conversation import Message
from ..media.fit import budget
from ..media.source import Media, View, shrink
from .base import Batch, Family, Put

LONGEST_EDGE = 2048  # the processor shrinks every picture to a small square; more than this is only memory


class Blip2(Family):
    model_types: ClassVar[tuple[str, ...]] = ("blip-2",)
    vision = ("vision_model", "query_tokens", "qformer", "language_projection")
    vision_blocks = "vision_model.encoder.layers"
    head = "language_model.lm_head"
    norms = ("norm", "final_layer_norm", "project_out")
    sees = "one picture"
    supports_flash = False

    def __init__(self, *checkpoints: Any) -> None:
        super().__init__(*checkpoints)
        self.decoder = "language_model.model.decoder" if self.text.model_type == "opt" else "language_model.model"
        self.least_picture = self.config.num_query_tokens
        vision_config = self.config.vision_config
        self.patches_per_token = (vision_config.image_size // vision_config.patch_size) ** 2 / self.least_picture

    def vision_bytes(self, item: int) -> int:
        vision_config, former = self.config.vision_config, self.config.qformer_config
        patches = (vision_config.image_size // vision_config.patch_size) ** 2 + 1
        tower = patches * (5 * vision_config.hidden_size + 2 * vision_config.intermediate_size) * item
        rows = self.qformer_rows()  # the Q-Former may be in float32
        queries = 4 * (
            patches * 2 * (vision_config.hidden_size + former.hidden_size) + rows * 4 * former.intermediate_size
        )
        return int((3 * vision_config.image_size**2 * item + max(tower, queries)) // self.least_picture + 1)

    def qformer_rows(self) -> int:
        return self.least_picture

    def generator(self, model: Any) -> Any:
        return model.language_model

    def view(self, media: Media, bounds: budget.Bounds) -> View:
        width, height = shrink(media.source.width, media.source.height, bounds.pixels, LONGEST_EDGE)
        frames = budget.spread(media, 1) if media.source.kind == "video" else ()
        return View(media, "image", width, height, self.least_picture, frames)

    def cost(self, view: View) -> int:
        return view.tokens

    def render(self, messages: list[Message[View]]) -> str:
        """The paper's form for dialogue. A picture without a question gets a caption."""
        if not any(message.text for message in messages):
            return ""
        forms = {"system": "{}", "user": "Question: {} Answer:", "assistant": "{}"}
        return " ".join(forms[message.role].format(message.text.strip()) for message in messages)

    def tokens(self, messages: list[Message[View]]) -> tuple[list[int], list[bool]]:
        """Older configs name no image token. None is needed, since features replace whatever stands there."""
        before, after = self.around_picture(messages)
        count = sum(view.tokens for message in messages for view in message.attachments)
        ids = before + [0] * count + after
        return ids, [False] * len(before) + [True] * count + [False] * len(after)

    def around_picture(self, messages: list[Message[View]]) -> tuple[list[int], list[int]]:
        text = " ".join(filter(None, [self.render(messages), self.prefix.lstrip() * self.prompt_has_prefix]))
        return [], self.enclosed(self.tokenize(text))

    def enclosed(self, ids: list[int]) -> list[int]:
        """Adds the special tokens that the tokenizer puts around any text."""
        marked = self.tokenizer("a", return_special_tokens_mask=True)
        flags, around = marked["special_tokens_mask"], marked["input_ids"]
        return [*around[: flags.index(0)], *ids, *around[len(flags) - flags[::-1].index(0) :]]

    def batches(self, view: View, frames: Iterator[Image.Image], tokens: int) -> Iterator[Batch]:
        yield {"pixels": self.pixels(frames)}

    def pixels(self, frames: Iterator[Image.Image]) -> Tensor:
        return self.processor.image_processor(list(frames), return_tensors="pt")["pixel_values"]

    def encode(self, tower: dict[str, Any], batch: Batch, put: Put) -> Tensor:
        vision = tower["vision_model"]
        patches = vision(put(batch["pixels"].to(vision.dtype))).last_hidden_state
        text = {name: put(tensor) for name, tensor in batch.items() if name != "pixels"}
        output = tower["qformer"](query_embeds=tower["query_tokens"], encoder_hidden_states=patches, **text)
        return tower["language_projection"](output.last_hidden_state[0, : self.least_picture].to(patches.dtype))
