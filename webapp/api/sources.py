"""Turns what a request gives for its media into files: data that was spooled, a `file://` URL or a host's URL."""

import os
from pathlib import Path

from models.errors import UserError
from models.settings import Settings
from webapp.api.fetch import Download, MediaHosts
from webapp.api.spool import Spool
from webapp.state import AppState
from webapp.store.media_dirs import path_of


class Sources:
    """One request's. A file that is to be fetched has its path at once, and its content after `fetch`."""

    def __init__(self, state: AppState, spool: Spool) -> None:
        self._serving, self._folders, self._spool = state.serving, state.media, spool
        self._hosts = MediaHosts(state.serving.media_host)
        self._downloads: list[Download] = []

    def frames(self, url: str) -> list[Path] | None:
        """Those of a `data:video/jpeg` URL. None for any other."""
        return self._spool.frames.get(url)

    def file(self, url: str, name: str, attachment: int) -> Path:
        if path := self._spool.files.get(url):
            return path
        scheme = url.partition(":")[0].lower()
        if scheme == "file" and self._serving.media_dir:
            if (path := path_of(url)) is None or not self._folders.allows(real := Path(os.path.realpath(path))):
                raise UserError("'{name}' is not under a --media-dir folder of this server.", name=name)
            return real
        if scheme in ("http", "https") and self._serving.media_host:
            self._downloads.append(Download(self._hosts.check(url, name), self._spool.new_path(), name, attachment))
            return self._downloads[-1].target
        if self._serving.media_dir or self._serving.media_host:
            raise UserError(
                "Send {name} as a base64 data: URL, a file:// URL under --media-dir, or a URL on a --media-host.",
                name=name,
            )
        raise UserError(
            "Send {name} as a base64 data: URL. This server opens no paths and fetches no URLs, "
            "since it has no --media-dir or --media-host.",
            name=name,
        )

    @property
    def has_downloads(self) -> bool:
        return bool(self._downloads)

    async def fetch(self, settings: Settings) -> None:
        await self._hosts.fetch(self._downloads, settings)
