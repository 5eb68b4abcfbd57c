"""A tiny SigLIP that has been taught the colours of the squares in `camera.film`, so that words find moments."""

import numpy as np
import tokenizers
import torch
import transformers as tf
from PIL import Image

from tests.support import camera

COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 220), "green": (40, 200, 40), "红": (200, 40, 40)}
SIDE = 32


def film(path, seconds, **starts):
    """With a square of each named colour, for two seconds from its start."""
    events = [camera.Event(start, colour=COLOURS[name]) for name, start in starts.items()]
    return camera.film(path, seconds, events, size=(160, 90), clock=0, dusk=0, pulse=0)


def siglip(folder, seed=0):
    """Any word that it does not know means the empty scene."""
    torch.manual_seed(seed)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(["<pad>", "<unk>", *COLOURS])}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 8, "max_position_embeddings": 8, "bos_token_id": None, "eos_token_id": None}
    model = tf.SiglipModel(
        tf.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": SIDE, "patch_size": 16})
    )
    model.logit_scale.data.fill_(np.log(20))
    pictures = tf.SiglipImageProcessor(size={"height": SIDE, "width": SIDE})
    names = [*COLOURS, "nothing"]
    ids = tokenizer([f"a photo of {name}" for name in names] + [f"a photo of a {name} square" for name in names],
                    padding="max_length", max_length=8, return_tensors="pt")["input_ids"]  # fmt: skip
    pixels = pictures([scene(COLOURS.get(name)) for name in names], return_tensors="pt")["pixel_values"]
    same = torch.tensor([[COLOURS.get(a) == COLOURS.get(b) for b in names] for a in names]).float().repeat(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(150):
        logits = model(input_ids=ids, pixel_values=pixels + 0.02 * torch.randn_like(pixels)).logits_per_text
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits - 10, same).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tf.SiglipProcessor(pictures, tokenizer).save_pretrained(folder)
    return folder


def scene(colour):
    blotches = np.random.default_rng(0).integers(70, 170, (9, 16, 3), dtype=np.uint8)
    picture = Image.fromarray(blotches).resize((160, 90), Image.BICUBIC)
    if colour:
        picture.paste(colour, (80, 45, 92, 57))
    return picture
