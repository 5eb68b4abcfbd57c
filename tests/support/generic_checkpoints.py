"""Small checkpoints of architectures that have no family."""

import transformers as tf

from tests.support.checkpoints import VOCABULARY, decoder, save, text_only, tokenizer, tower


def template(image, video, start=""):
    return (
        start + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}"
        f"{{{{ c.text if c.type == 'text' else '{image}' if c.type == 'image' else '{video}' }}}}{{% endfor %}}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def words(**marks):
    """The marks have the ids from 3 on."""
    specials = ["<pad>", "<|im_start|>", "<|im_end|>", *marks.values()]
    return tokenizer(specials, eos_token="<|im_end|>", pad_token="<pad>", extra_special_tokens=marks)


def gemma4(folder, layers=8, **sizes):
    """With all that can go wrong across cards: windows, two-way attention in a picture, shared keys, layers' inputs."""
    marks = {f"{name}_token": f"<|{name}|>" for name in ("image", "video", "audio", "boi", "eoi", "boa", "eoa")}
    text = decoder(
        layers, head_dim=16, global_head_dim=32, sliding_window=24, use_bidirectional_attention="vision", **sizes
    )
    text |= {"layer_types": ["sliding_attention", "full_attention"] * (layers // 2), "num_kv_shared_layers": 4}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
    vision = tower(num_hidden_layers=1, num_key_value_heads=2, head_dim=16, patch_size=4, position_embedding_size=256)
    ids = {f"{name}_id": number for number, name in enumerate(marks, start=3) if name != "eoa_token"}
    config = tf.Gemma4Config(text_config=text, vision_config=vision, audio_config=None, **ids)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(),
        tf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        words(**marks),
        tf.Gemma4VideoProcessor(patch_size=4),
        chat_template=template("<|image|>", "<|video|>"),
    )
    return save(folder, tf.Gemma4ForConditionalGeneration, config, processor)


def llava_onevision(folder, **sizes):
    size, grids = {"height": 56, "width": 56}, [[56, 56], [56, 112], [112, 56], [112, 112], [224, 224]]
    config = tf.LlavaOnevisionConfig(
        text_config=decoder(model_type="qwen2", **sizes),
        vision_config=tower(model_type="siglip_vision_model", image_size=56, patch_size=14, vision_use_head=False),
        image_token_index=3,
        video_token_index=4,
        image_grid_pinpoints=grids,
    )
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=grids),
        words(image_token="<image>", video_token="<video>"),
        tf.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=template("<image>", "<video>"),
    )
    return save(folder, tf.LlavaOnevisionForConditionalGeneration, config, processor)


def internvl(folder):
    size = {"height": 56, "width": 56}
    config = tf.InternVLConfig(
        text_config=decoder(model_type="qwen2"),
        vision_config=tower(image_size=56, patch_size=14),
        image_token_id=3,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    marks = {"context_image_token": "<IMG_CONTEXT>", "start_image_token": "<img>", "end_image_token": "</img>"}
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=size, max_patches=6),
        words(**marks, video_token="<video>"),
        tf.InternVLVideoProcessor(size=size),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>", "<video>"),
    )
    return save(folder, tf.InternVLForConditionalGeneration, config, processor)


def llava(folder):
    """It takes pictures, and no video."""
    vision = tower(model_type="clip_vision_model", image_size=56, patch_size=14)
    config = tf.LlavaConfig(text_config=decoder(model_type="llama"), vision_config=vision, image_token_index=3)
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        words(image_token="<image>"),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>", ""),
    )
    return save(folder, tf.LlavaForConditionalGeneration, config, processor)


BUILDERS = {
    "gemma4": gemma4,
    "llava-onevision": llava_onevision,
    "internvl": internvl,
    "llava": llava,
    "mistral": lambda folder: text_only(folder, "mistral", sliding_window=24),
}
