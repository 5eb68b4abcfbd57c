"""Results that are slow to work out, kept in a folder under a hash of all that they depend on."""

import contextlib
import hashlib
import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

from .lru import Lru
from .units import MIB

KEPT_SECONDS = 30 * 24 * 3600  # since an entry was last used
KEPT_IN_MEMORY = 64 * MIB


class Cache:
    """Keys and values are whatever JSON can hold. Processes may share the folder.

    Without a folder, or while it cannot be written, entries last as long as this object.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.failure = ""  # why the latest entry did not reach the folder
        self._memory: Lru[str] = Lru(KEPT_IN_MEMORY)
        self._sweep_at = 0.0

    def get(self, *key: object) -> Any:
        """None if there is no such entry."""
        name = _name(key)
        if self.folder:
            with contextlib.suppress(OSError, ValueError):  # a power cut may leave an entry empty
                value = json.loads((self.folder / name).read_bytes())
                os.utime(self.folder / name)
                return value
        return json.loads(self._memory.get(name) or "null")

    def put(self, value: Any, *key: object) -> None:
        name, text = _name(key), json.dumps(value)
        if self.folder:
            try:
                return self._write(self.folder, name, text)
            except OSError as error:
                self.failure = str(error.strerror)
        return self._memory.put(name, text, len(text))

    def _write(self, folder: Path, name: str, text: str) -> None:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        unfinished = folder / f"{name}.{secrets.token_hex(4)}"
        unfinished.write_text(text)
        unfinished.replace(folder / name)
        if time.time() > self._sweep_at:
            self._sweep_at = time.time() + 24 * 3600
            for entry in folder.iterdir():
                with contextlib.suppress(OSError):
                    if entry.stat().st_mtime < time.time() - KEPT_SECONDS:
                        entry.unlink()


def _name(key: tuple[object, ...]) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest() + ".json"
