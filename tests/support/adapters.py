"""LoRA adapters with random values, which peft itself makes and runs."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import stock

TOKENS = 6


def train(base, folder, tokens=None, **options):
    """Saves an adapter with random values. Returns the model that peft runs with it."""
    import peft

    model = stock.load.__wrapped__(base)[0]
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    torch.manual_seed(1)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], **options})
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return model.eval()


def answer_of(trained, base, question, reply):
    inputs = stock.template_inputs(trained, stock.load(base)[1], [question], reply.media)
    with torch._C.DisableTorchFunction():
        return trained.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, reply.prompt_tokens :].tolist()


def rewrite(folder, rename=lambda name: name, **config):
    path = folder / "adapter_model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items()}, path)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
