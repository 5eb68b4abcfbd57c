"""GGUF is llama.cpp's format. It is recognised in order to say how to serve it."""

import shlex
from pathlib import Path

from ..errors import UserError


def refusal(source: str) -> UserError:
    path = Path(source).expanduser()
    if path.exists() or path.suffix.lower() == ".gguf":
        files = sorted(path.rglob("*.[gG][gG][uU][fF]")) if path.is_dir() else [path]
        model = next((file for file in files if "mmproj" not in file.name), "MODEL.gguf")
        projector = next((file for file in files if "mmproj" in file.name), None)
        arguments = ["-m", str(model)]
        if projector:
            arguments += ["--mmproj", str(projector)]
    else:
        arguments = ["-hf", source]
    return UserError(
        "{model} is in the GGUF format, which llama.cpp runs.[ Serve it with `{command}`, and use "
        "{@backend:http://127.0.0.1:8080/v1} in place of {@model}.] For pictures it also needs its mmproj file.",
        model=source,
        command=shlex.join(["llama-server", *arguments, "--port", "8080"]),
    )


def refuse_if_only_gguf(source: str, names: list[str]) -> None:
    suffixes = {Path(name).suffix.lower() for name in names}
    if ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}:
        raise refusal(source)


def is_gguf_file(path: Path) -> bool:
    """Tells a GGUF file by its content, since Ollama's files have no suffix."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False
