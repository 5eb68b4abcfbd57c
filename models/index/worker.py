"""The index model's process. It runs on the CPU, and is given pixels, never a user's file."""

import logging
from dataclasses import replace
from typing import Any

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.disk import GENERATING
from ..checkpoints.fingerprint import files_fingerprint
from ..conversation import Progress
from ..errors import UserError
from ..side_process import Report, serve
from .embedder import Embedded, Job

_loaded: dict[tuple[str, bool], tuple[Any, Any, str]] = {}  # the one model, with its processor and its fingerprint
log = logging.getLogger(__name__)


def _load(job: Job, report: Report) -> tuple[Any, Any, str]:
    import transformers

    from ..cpu.install import speed_up

    checkpoint = Checkpoint.find(job.model, model_dir=job.model_dir)
    if not {"text_config", "vision_config"} <= checkpoint.config.keys() or _can_generate(checkpoint.config):
        raise UserError(
            "{model} is not an image-text embedding model, such as SigLIP[ ({@index_model})].", model=job.model
        )
    folder = checkpoint.fetch(lambda progress: report(replace(progress, stage="index_model")))
    report(Progress("index_model"))
    options = {"trust_remote_code": False, "dtype": "float32", "use_kernels": False}
    model, info = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **options)
    if info["missing_keys"]:
        raise UserError("{model} lacks some of its weights. Download it again.", model=job.model)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    if job.kernels and hasattr(model, "vision_model"):
        for note in speed_up([model.vision_model], model.dtype):
            log.warning("%s: %s", job.model, note)
    return model.eval(), processor, files_fingerprint(checkpoint)


def _can_generate(config: dict[str, Any]) -> bool:
    return any(name.endswith(GENERATING) for name in config.get("architectures") or ())


def work(job: Job, report: Report) -> Embedded:
    key = job.model, job.kernels
    if key not in _loaded:
        report(Progress("index_model"))  # before the imports, which take seconds
        _loaded.clear()
        _loaded[key] = _load(job, report)
    import torch  # here, so that a broken installation is reported as any failure is

    model, processor, fingerprint = _loaded[key]
    with torch.inference_mode():
        if isinstance(job.items[0], str):
            # SigLIP was trained on lower case, padded to its full length, and reads the last position.
            length, texts = model.config.text_config.max_position_embeddings, [str(one).lower() for one in job.items]
            ids = processor.tokenizer(
                texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
            )
            output = model.get_text_features(input_ids=ids["input_ids"])
        else:
            output = model.get_image_features(**processor.image_processor(list(job.items), return_tensors="pt"))
        vectors = torch.nn.functional.normalize(output.pooler_output, dim=-1).numpy()
        return Embedded(vectors, fingerprint, float(model.logit_scale.exp()))


if __name__ == "__main__":
    serve(work)
