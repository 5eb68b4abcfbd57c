"""The reference for a model without a family: the processor's `apply_chat_template` and `generate`, on the CPU."""

import functools

import numpy as np
import torch

from tests.support import stock
from tests.support.harness import said, user

LONG_TEXT = "The quick brown fox jumps over the lazy dog, 1 2 3. " * 8  # many sliding windows long
MODELS = ["gemma4", "llava-onevision", "internvl", "mistral"]


@functools.cache
def stock_answer(folder, messages, media, tokens):
    """The prompt's length and the greedy tokens."""
    model, processor = stock.load(folder)
    if not hasattr(processor, "tokenizer"):
        return stock.answer(folder, messages, media, tokens)
    shown, timings = iter(media), []

    def item(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        frames = stock.pixels(part.path, seen := next(shown))
        if seen.kind == "image":
            return {"type": "image", "image": frames[0]}
        timings.append(stock.metadata(part.path, seen))
        timings[-1].width, timings[-1].height = frames[0].size
        return {"type": "video", "video": np.stack(frames)}

    turns = [{"role": message.role, "content": [item(part) for part in message.parts]} for message in messages]
    options = {"video_metadata": timings, "do_sample_frames": False} if timings else {}
    with torch._C.DisableTorchFunction():  # it need not pay for the simulator's checks
        if processor.chat_template:
            chat = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = processor.apply_chat_template(turns, **chat, processor_kwargs=options)
        else:
            pictures = [part["image"] for turn in turns for part in turn["content"] if "image" in part]
            inputs = processor(images=pictures, text=["\n".join(m.text for m in messages)], return_tensors="pt")
        options = {"max_new_tokens": tokens, "do_sample": False, "return_dict_in_generate": True, "output_scores": True}
        output = model.generate(**inputs.to(torch.float32), **options)
    return inputs["input_ids"].shape[1], output.sequences[0, -len(output.scores) :].tolist()


def ask_like_stock(model, folder, *messages):
    reply = model.ask(*messages, tokens=6)
    assert (reply.prompt_tokens, reply.ids) == stock_answer(folder, messages, tuple(reply.media), 6)
    return reply


def conversation(model, folder, files):
    if model.engine.family.sees == "nothing":
        first = ask_like_stock(model, folder, question := user(LONG_TEXT))
        return ask_like_stock(model, folder, question, said(first), user("And then?"))
    one = ask_like_stock(model, folder, question := user(files["photo"], "What is this?"))
    assert one.ids != ask_like_stock(model, folder, user(files["other"], "What is this?")).ids
    last = ask_like_stock(model, folder, question, said(one), user(files["wide"], files["clip"], "And these?"))
    features = model.engine.family.feature_ids
    assert sum(shown.tokens for shown in last.media) == sum(t in features for t in model.sequences[2].prompt.ids)
    assert len(last.media[2].timestamps) == 6
    return last
