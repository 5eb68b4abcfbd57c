"""The reference: stock transformers on one device, with its own processor and `generate`."""

import functools

import av
import numpy as np
import torch
import transformers as tf
from PIL import Image
from transformers.video_utils import VideoMetadata


@functools.cache
def load(folder):
    folder = folder / "whole" if is_ziya(folder) else folder
    processor = tf.AutoProcessor.from_pretrained(folder)
    auto = tf.AutoModelForImageTextToText if hasattr(processor, "tokenizer") else tf.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=torch.float32).eval()
    if getattr(model.config, "image_token_index", 0) is None:  # stock cannot run an older config as it is
        model.config.image_token_index = processor.tokenizer.convert_tokens_to_ids("<image>")
    return model, processor


def is_ziya(folder):
    return (folder / "whole").exists()


def pixels(path, shown):
    """What the product says that it showed the model, read again without the product."""
    if shown.kind == "image":
        pictures = [Image.open(path).convert("RGB")]
    else:
        with av.open(str(path)) as container:
            frames = (f for f in container.decode(video=0) if round(f.time, 3) in shown.timestamps)
            pictures = [frame.to_image() for frame in frames]
    return [picture.resize((shown.width, shown.height), Image.Resampling.BICUBIC) for picture in pictures]


def metadata(path, shown):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        rate, count = float(stream.average_rate), stream.frames
    return VideoMetadata(count, rate, duration=count / rate, frames_indices=[round(t * rate) for t in shown.timestamps])


def template_inputs(model, processor, messages, media):
    if not hasattr(processor, "tokenizer"):
        turns = [{"role": message.role, "content": message.text} for message in messages]
        return processor.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    files = [file for message in messages for file in message.attachments]
    kinds = iter(shown.kind for shown in media)
    turns = [
        {
            "role": message.role,
            "content": [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": next(kinds)} for p in message.parts
            ],
        }
        for message in messages
    ]
    text = processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False, enable_thinking=False)
    images = [pixels(files[shown.index].path, shown)[0] for shown in media if shown.kind == "image"]
    videos = [(files[shown.index].path, shown) for shown in media if shown.kind == "video"]
    options = {"do_resize": False} if "qwen" in model.config.model_type else {}
    if images:
        options["images"] = [images] if model.config.model_type == "smolvlm" else images
        if model.config.model_type == "smolvlm":
            options["do_image_splitting"] = max(images[0].size) > model.config.vision_config.image_size
    if videos:
        options["videos"] = [np.stack(pixels(*video)) for video in videos]
        options |= {"video_metadata": [metadata(*video) for video in videos], "do_sample_frames": False}
    return processor(text=text, return_tensors="pt", **options)


def blip_inputs(model, processor, messages, media):
    files = [file for message in messages for file in message.attachments]
    text = " ".join(f"Question: {m.text.strip()} Answer:" if m.role == "user" else m.text.strip() for m in messages)
    if model.config.model_type == "instructblip" and len(messages) == 1:
        text = messages[0].text.strip()
    picture = pixels(files[media[0].index].path, media[0])[0] if media else None
    inputs = processor(images=picture, text=text, return_tensors="pt")
    return inputs if media else {name: value for name, value in inputs.items() if "qformer" not in name}


def ziya_inputs(model, processor, messages, media):
    names = {"user": "<human>:", "assistant": "<bot>:"}
    text = "".join(f"{names[message.role]}{message.text.strip()}\n" for message in messages) + "<bot>:"
    ids = processor.tokenizer("<image>" * 16 * len(media) + text, return_tensors="pt").input_ids
    return {**blip_inputs(model, processor, messages, media), "input_ids": ids, "attention_mask": torch.ones_like(ids)}


def answer(folder, messages, media, tokens):
    """The prompt's length and the greedy tokens."""
    model, processor = load(folder)
    is_blip = "blip" in model.config.model_type
    inputs = (ziya_inputs if is_ziya(folder) else blip_inputs if is_blip else template_inputs)(
        model, processor, messages, media
    )
    length = inputs["input_ids"].shape[1]
    generator = model.language_model if is_blip and not media else model
    with torch._C.DisableTorchFunction():  # it runs on the CPU, and need not pay for the simulator's checks
        output = generator.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0].tolist()
    return length, output[1 if model.config.get_text_config().is_encoder_decoder else length :]


def text(folder, ids):
    processor = load(folder)[1]
    return getattr(processor, "tokenizer", processor).decode(ids, skip_special_tokens=True).lstrip().rstrip("\ufffd")
