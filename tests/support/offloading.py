"""Small mixtures whose experts are most of their weights, on cards that are too small for them."""

from models.hardware.cards import imagined
from models.planning import make_plan
from models.settings import Settings
from tests.simulator import Rig
from tests.support import checkpoints
from tests.support.harness import MAX_BATCH

EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
BUILDERS = {
    "qwen3-moe": lambda folder: checkpoints.qwen3(folder, "Qwen3VLMoe", **EXPERTS),
    "qwen3.5-moe": lambda folder: checkpoints.qwen3_5(
        folder, "Qwen3_5Moe", shared_expert_intermediate_size=32, **EXPERTS
    ),
}
OPTIONS = {"offload": "experts", "context": 512, "quantize": "none"}


def tight_rig(folder, model, count, left_out, options, **machine):
    """Gives cards that together lack the room for so many layers' experts."""
    settings = {"model": str(model), "dtype": "float32", "reserve": 0, "max_batch": MAX_BATCH, "draft": "off"} | options
    settings["kernels"] = "auto" if machine.get("triton") else "off"
    whole = make_plan(Settings(**settings), imagined(f"{count}x24GiB"))[1]
    experts = max(part.experts.weights for part in whole.footprint.parts if part.experts)
    free = (sum(share.planned - share.vision_copy for share in whole.shares) - left_out * experts) // count
    return Rig(folder, f"{count}x24GiB", free=f"{count}x{int(free)}B", **machine)
