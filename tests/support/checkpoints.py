"""Small checkpoints of the real architectures, with seeded random weights whose answers depend on the pictures."""

import json
import shutil

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = """The quick brown fox jumps over the lazy dog while three bottles stand on a wooden table.
What is in this picture? Describe the video, and tell me what happens next. 描述一下视频内容。
You are provided the following series of frames from a video. Frame from seconds Question Answer user assistant"""
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for c in m.content %}{% if c.type == 'text' %}{{ c.text }}{% else %}"
    "<|vision_start|><|{{ c.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As the published templates do, Qwen3-VL's drops every system message but the first, and Qwen3.5's refuses them.
QWEN3 = CHATML.replace(
    "m in messages %}", "m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
)
ALWAYS_THINKING = QWEN3.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
THINKING = CHATML.replace(
    "assistant\n{% endif %}",
    "assistant\n<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}{% endif %}",
).replace(
    "{{ m.role }}\n",
    "{{ m.role }}\n{{ raise_exception('A late system message.') if m.role == 'system' and not loop.first else '' }}"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
)
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
UTTERANCES = (
    "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
    "{% for c in m.content %}{{ c.text if c.type == 'text' else '<image>' if c.type == 'image' else '' }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
QWEN_TOKENS = [
    f"<|{n}|>" for n in ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
VOCABULARY = 512
CALLS = {
    "json": '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n',
    "xml": "<function={{ c.function.name }}>\n{% for k, v in c.function.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n",
}


def with_tools(template, form):
    tools = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    calls = "{% for c in m.tool_calls or [] %}<tool_call>\n" + CALLS[form] + "</tool_call>{% endfor %}<|im_end|>"
    return tools + template.replace("<|im_end|>", calls)


def tokenizer(specials, around=None, **names):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([CORPUS], trainer)
    if around:
        marks = [(token, core.token_to_id(token)) for token in specials if token in around]
        core.post_processor = processors.TemplateProcessing(single=around, special_tokens=marks)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **names)


def randomize(model):
    """Default initialisation is so faint that every picture gets the same answer."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                scale = (
                    0.25
                    if "embed_" in name or "shared." in name
                    else 1.4 / weight[(0, 0) if "experts" in name else 0].numel() ** 0.5
                )
                weight.normal_(0, 1.0 if "query_tokens" in name else scale, generator=generator)
    return model


def save(folder, model_class, config, processor):
    torch.manual_seed(0)
    randomize(model_class(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def decoder(layers=8, width=64, limit=4096, **more):
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": limit,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **more,
    }


def qwen_parts(tied=False, patch=14, **sizes):
    """What the three Qwen families share: the config's outer fields, and the processor's parts."""
    text = decoder(**sizes)
    eighth = text["hidden_size"] // text["num_attention_heads"] // 8
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2 * eighth, eighth, eighth]}
    ids = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
    parts = {
        "image_processor": tf.Qwen2VLImageProcessor(patch_size=patch),
        "tokenizer": tokenizer(QWEN_TOKENS, eos_token="<|im_end|>", pad_token="<|endoftext|>"),
        "chat_template": CHATML,
    }
    return {"text_config": text, "tie_word_embeddings": tied, **ids}, parts


def qwen2(folder, tower_width=32, tower_depth=2, **options):
    outer, parts = qwen_parts(**options)
    width = outer["text_config"]["hidden_size"]
    vision = {"depth": tower_depth, "embed_dim": tower_width, "num_heads": 2, "hidden_size": width}
    processor = tf.Qwen2VLProcessor(video_processor=tf.Qwen2VLVideoProcessor(), **parts)
    return save(folder, tf.Qwen2VLForConditionalGeneration, tf.Qwen2VLConfig(vision_config=vision, **outer), processor)


def qwen2_5(folder):
    outer, parts = qwen_parts()
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 86, "num_heads": 2, "out_hidden_size": 64}
    config = tf.Qwen2_5_VLConfig(vision_config=vision | {"fullatt_block_indexes": [1], "window_size": 56}, **outer)
    processor = tf.Qwen2_5_VLProcessor(video_processor=tf.Qwen2VLVideoProcessor(), **parts)
    return save(folder, tf.Qwen2_5_VLForConditionalGeneration, config, processor)


def qwen3(folder, kind="Qwen3VL", template=QWEN3, **text):
    outer, parts = qwen_parts(patch=16, **{"head_dim": 16} | text)
    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 128, "num_heads": 2}
    vision["out_hidden_size"] = outer["text_config"]["hidden_size"]
    vision |= {"deepstack_visual_indexes": [0, 1, 2] if "VL" in kind else [], "num_position_embeddings": 64}
    if "VL" not in kind:
        outer["text_config"]["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    parts["image_processor"] = tf.Qwen2VLImageProcessor(patch_size=16, min_pixels=65536, max_pixels=16777216)
    processor = tf.Qwen3VLProcessor(video_processor=tf.Qwen3VLVideoProcessor(), **parts | {"chat_template": template})
    config = getattr(tf, f"{kind}Config")(vision_config=vision, **outer)
    return save(folder, getattr(tf, f"{kind}ForConditionalGeneration"), config, processor)


def qwen3_5(folder, kind="Qwen3_5", **text):
    """Its template opens an answer with a think block, which the history does not have."""
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    qwen3(folder, kind, THINKING, **heads, linear_key_head_dim=16, linear_value_head_dim=16, **text)
    weights = load_file(folder / "model.safetensors")
    for name in weights:  # so that a state lasts for many tokens, and a wrong one shows
        weights[name] -= 6 * name.endswith("A_log")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def tower(**more):
    return {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, **more}


def smolvlm(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    specials = ["<pad>", "<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}
    processor = tf.SmolVLMProcessor(
        tf.SmolVLMImageProcessor(**sizes),
        tokenizer(specials + tiles, eos_token="<end_of_utterance>", pad_token="<pad>"),
        tf.SmolVLMVideoProcessor(**sizes),
        image_seq_len=16,
        chat_template=UTTERANCES,
    )
    config = tf.SmolVLMConfig(
        text_config=decoder(model_type="llama"),
        vision_config=tower(image_size=128, patch_size=16),
        scale_factor=2,
        image_token_id=3,
        pad_token_id=0,
    )
    return save(folder, tf.SmolVLMForConditionalGeneration, config, processor)


def blip_parts(text, around):
    config = {
        "vision_config": tower(image_size=112, patch_size=14),
        "qformer_config": tower(num_hidden_layers=2, encoder_hidden_size=32, vocab_size=VOCABULARY),
        "text_config": text,
        "num_query_tokens": 16,
        "image_token_index": 3,
    }
    words = tokenizer(["<pad>", "<s>", "</s>", "<image>"], around, bos_token="<s>", eos_token="</s>", pad_token="<pad>")
    return config, (tf.BlipImageProcessor(size={"height": 112, "width": 112}), words)


def blip2(folder):
    text = decoder(limit=2048, model_type="opt", ffn_dim=256, word_embed_proj_dim=64)
    del text["intermediate_size"], text["num_key_value_heads"]
    config, parts = blip_parts(text, "<s> $A")
    processor = tf.Blip2Processor(*parts, num_query_tokens=16)
    return save(folder, tf.Blip2ForConditionalGeneration, tf.Blip2Config(**config), processor)


def flan_t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_heads": 4, "num_layers": 6, "vocab_size": VOCABULARY}
    ids = {"eos_token_id": 2, "decoder_start_token_id": 0}
    return {"model_type": "t5", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, **sizes, **ids}


def as_published(folder):
    """Flan-T5's checkpoints have a head of their own, and say so in the config's older way."""
    weights = load_file(folder / "model.safetensors")
    weights["language_model.lm_head.weight"] = torch.randn(VOCABULARY, 64, generator=torch.Generator().manual_seed(1))
    for name in weights:  # T5 does not scale its attention, and relies on small queries
        weights[name] *= 0.25 if name.endswith(".q.weight") else 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    def older(config):
        config["text_config"].pop("scale_decoder_outputs")
        config["text_config"]["tie_word_embeddings"] = False

    edit_config(folder, older)
    return folder


def blip2_t5(folder):
    config, parts = blip_parts(flan_t5(), "$A </s>")
    processor = tf.Blip2Processor(*parts, num_query_tokens=16)
    as_published(save(folder, tf.Blip2ForConditionalGeneration, tf.Blip2Config(**config), processor))
    edit_config(folder, lambda config: config.pop("image_token_index"))
    return folder


def instructblip(folder, text=None, around="<s> $A"):
    config, parts = blip_parts(text or decoder(limit=2048, model_type="llama"), around)
    config["qformer_config"]["max_position_embeddings"] = 128
    words = tokenizer(["[PAD]", "[CLS]", "[SEP]"], "[CLS] $A [SEP]", pad_token="[PAD]")
    processor = tf.InstructBlipProcessor(*parts, words, num_query_tokens=16)
    return save(folder, tf.InstructBlipForConditionalGeneration, tf.InstructBlipConfig(**config), processor)


def ziya(folder):
    """The vision side, with its LLaMA in `language/`, and in `whole/` the two as one stock BLIP-2."""
    config, parts = blip_parts(decoder(limit=2048, model_type="llama"), "<s> $A")
    processor = tf.Blip2Processor(*parts, num_query_tokens=16)
    whole = save(folder / "whole", tf.Blip2ForConditionalGeneration, tf.Blip2Config(**config), processor)
    model = tf.Blip2ForConditionalGeneration.from_pretrained(whole)
    model.language_model.save_pretrained(folder / "language")
    parts[1].save_pretrained(folder / "language")
    weights = {name: value for name, value in model.state_dict().items() if not name.startswith("language_model.")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model.config.save_pretrained(folder)
    own = {"architectures": ["ZiyaBlip2ForCausalLM"], "auto_map": {"AutoModelForCausalLM": "absent.Ziya"}}
    edit_config(folder, lambda config: config.update(own, human_name="<human>", assistant_name="<bot>"))
    return folder


def text_only(folder, kind, **sizes):
    words = tokenizer(QWEN_TOKENS[:3], eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHATML)
    config = tf.AutoConfig.for_model(kind, **decoder(**sizes))
    return save(folder, tf.AutoModelForCausalLM.from_config, config, words)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


BUILDERS = {
    "qwen2": qwen2,
    "qwen2-tied": lambda folder: qwen2(folder, tied=True),
    "qwen2-4": lambda folder: qwen2(folder, layers=4),
    "qwen2-2": lambda folder: qwen2(folder, layers=2),
    "qwen2-28": lambda folder: qwen2(folder, layers=28, limit=32768),
    "smolvlm": smolvlm,
    "qwen2.5": qwen2_5,
    "qwen3": qwen3,
    "qwen3-moe": lambda folder: qwen3(folder, "Qwen3VLMoe", **EXPERTS),
    "qwen3.5": qwen3_5,
    "qwen3.5-moe": lambda folder: qwen3_5(folder, "Qwen3_5Moe", shared_expert_intermediate_size=32, **EXPERTS),
    "blip2": blip2,
    "blip2-t5": blip2_t5,
    "instructblip": instructblip,
    "instructblip-t5": lambda folder: as_published(instructblip(folder, flan_t5(), "$A </s>")),
    "ziya": ziya,
    "text-qwen2": lambda folder: text_only(folder, "qwen2"),
    "text-llama": lambda folder: text_only(folder, "llama"),
    "text-cohere": lambda folder: text_only(folder, "cohere", use_qk_norm=True, logit_scale=0.8),
}
FAMILIES = [name for name in BUILDERS if name not in ("qwen2-2", "qwen2-4", "qwen2-28")]


def full_size_qwen(folder, size):
    """A config alone, with the published dimensions of Qwen2-VL."""
    width, inner, layers, heads, kv_heads = {
        "2B": (1536, 8960, 28, 12, 2),
        "7B": (3584, 18944, 28, 28, 4),
        "72B": (8192, 29568, 80, 64, 8),
    }[size]
    text = decoder(
        layers, width, 32768, intermediate_size=inner, num_attention_heads=heads, num_key_value_heads=kv_heads
    )
    text["vocab_size"] = 151936 if size == "2B" else 152064
    config = tf.Qwen2VLConfig(text_config=text, vision_config={"hidden_size": width}, tie_word_embeddings=size == "2B")
    config.save_pretrained(folder)
    return folder


def full_size_random_qwen(folder, size, device="cpu"):
    """A card draws the weights in a second, where a CPU takes minutes."""
    config = tf.Qwen2VLConfig.from_pretrained(full_size_qwen(folder, size))
    config.update({name: value for name, value in qwen_parts()[0].items() if name.endswith("token_id")})
    with torch.device(device):
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tf.Qwen2VLProcessor(video_processor=tf.Qwen2VLVideoProcessor(), **qwen_parts()[1]).save_pretrained(folder)
    return folder


def changed(source, folder, change):
    shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
