"""Training tools save some of a model's tokenizer, processor and chat template, or none. The base supplies the rest."""

import json
import shutil
from pathlib import Path

from .files import CONFIG, read_json

VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "tekken.json", "*.tiktoken", "*.spm")
TOKENIZER = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
PROCESSOR = "processor_config.json"
PROCESSOR_PARTS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in VOCABULARIES)


def combine(own: Path, base: Path, target: Path) -> Path:
    """Fills `target` with `own`'s files, and with `base`'s where it has none. A tokenizer is taken whole."""
    target.mkdir()
    others = (CONFIG, "*processor_config.json", "*_tokenizer", "*.py")  # InstructBLIP has a second tokenizer's folder
    for folder, patterns in ((base, others), (own, others), (own if has_tokenizer(own) else base, TOKENIZER)):
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            if path.is_dir():
                shutil.copytree(path, target / path.name, copy_function=shutil.copyfile, dirs_exist_ok=True)
            else:
                shutil.copyfile(path, target / path.name)
    if (base / PROCESSOR).is_file() and not (own / PROCESSOR).is_file():  # its sections would override `own`'s files
        overridden = [part for part, name in PROCESSOR_PARTS.items() if (own / name).is_file()]
        kept = {key: value for key, value in read_json(base / PROCESSOR).items() if key not in overridden}
        (target / PROCESSOR).write_text(json.dumps(kept))
    # A tokenizer that is saved alone brings the base tokenizer's template along, which may have no place for pictures.
    template = template_of(own)
    if template := (template if template != _template_in(base / "tokenizer_config.json") else "") or template_of(base):
        (target / "chat_template.jinja").write_text(template, encoding="utf-8")
    return target


def template_of(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    names = ("chat_template.json", PROCESSOR, "tokenizer_config.json")
    return next(filter(None, (_template_in(folder / name) for name in names)), "")


def _template_in(path: Path) -> str:
    template = read_json(path).get("chat_template") if path.is_file() else None
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template or ""
