"""Turns what a request gives for its media into files.

That is data which was spooled, a stored file, a `file://` URL under a --media-dir, or a URL on a --media-host and on no
other host.
"""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path

import httpx

from models import __version__, limits
from models.conversation import Attachment
from models.errors import Code, UserError, gist
from models.notes import Text
from models.protocol.reader import FILE_ID_SCHEME, video_of
from models.settings import Settings, split_host
from models.utils.units import format_size
from webapp.auth.access import Visitor
from webapp.media.spool import Spool, too_many_frames
from webapp.media.stored_files import StoredFiles
from webapp.state import AppState
from webapp.store.media_dirs import path_of

PORTS = {"http": 80, "https": 443}
MOST_REDIRECTS = 5
HEADERS = {"user-agent": f"shardchat/{__version__}", "accept-encoding": "identity"}


@dataclass(frozen=True)
class Download:
    url: httpx.URL
    target: Path
    name: str
    attachment: int  # the frames of one list share it, and its limit on size


class Sources:
    """The files of one request. One that is to be fetched has its path at once, and its content after `fetch`."""

    def __init__(self, state: AppState, spool: Spool, visitor: Visitor) -> None:
        self._stored = StoredFiles(state, visitor)
        self._serving = state.serving
        self._folders = state.media
        self._spool = spool
        self._hosts = {split_host(host) for host in state.serving.media_host}
        self._downloads: list[Download] = []
        self._attachments = 0
        self._frames = 0

    def attach(self, source: object, name: str) -> Attachment:
        self._attachments += 1
        if isinstance(source, list):
            self._frames += len(source)
            if self._frames > limits.LISTED_FRAMES:
                raise too_many_frames()
            return video_of([self._file(str(url), name) for url in source])
        if paths := self._spool.frames.get(str(source)):
            return video_of([Attachment(path, name) for path in paths])
        return self._file(str(source), name)

    def _file(self, url: str, name: str) -> Attachment:
        if path := self._spool.files.get(url):
            return Attachment(path, name)
        scheme = url.partition(":")[0].lower()
        if scheme == FILE_ID_SCHEME:
            return self._stored.attachment(url.partition(":")[2])
        if scheme == "file" and self._serving.media_dir:
            if (path := path_of(url)) is None or not self._folders.allows(real := Path(os.path.realpath(path))):
                raise UserError("'{name}' is not under a --media-dir folder of this server.", name=name)
            return Attachment(real, path.name.encode(errors="backslashreplace").decode())
        if scheme in PORTS and self._serving.media_host:
            self._downloads.append(Download(self._checked(url, name), self._spool.new_path(), name, self._attachments))
            return Attachment(self._downloads[-1].target, name)
        if self._serving.media_dir or self._serving.media_host:
            raise UserError(
                "Send {name} as a base64 data: URL, a file:// URL under --media-dir, or a URL on a --media-host.",
                name=name,
            )
        raise UserError(
            "Send {name} as a base64 data: URL, or upload it to /v1/files. This server opens no paths and fetches no "
            "URLs, since it has no --media-dir or --media-host.",
            name=name,
        )

    def _checked(self, address: str, name: str) -> httpx.URL:
        """The URL is parsed by the library that will connect, so that the two cannot disagree about its host."""
        try:
            url = httpx.URL(address)
            if self._allows(url):
                return url
        except (httpx.InvalidURL, ValueError):
            pass
        raise _refusal(name, Text("its URL is not on a --media-host of this server, or has a user name in it"))

    def _allows(self, url: httpx.URL) -> bool:
        if url.scheme not in PORTS or url.userinfo or not 0 < (port := url.port or PORTS[url.scheme]) < 2**16:
            return False
        host = url.raw_host.decode().lower()
        return bool({(host, None), (host, port)} & self._hosts)

    async def fetch(self, settings: Settings) -> None:
        """Downloads every file, all within --time-limit."""
        if not self._downloads:
            return
        sizes = dict.fromkeys((one.attachment for one in self._downloads), 0)
        download = self._downloads[0]
        client = await asyncio.to_thread(httpx.AsyncClient, headers=HEADERS, timeout=settings.hang_timeout)
        try:
            async with client, asyncio.timeout(settings.time_limit):
                for download in self._downloads:
                    taken = sizes[download.attachment]
                    sizes[download.attachment] += await self._fetch(client, download, taken, settings.max_upload)
        except TimeoutError:
            raise _refusal(download.name, Text("it did not arrive within --time-limit")) from None
        except httpx.TimeoutException:
            raise _refusal(download.name, Text("its host was silent for longer than --hang-timeout")) from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise _refusal(download.name, gist(error)) from None

    async def _fetch(self, client: httpx.AsyncClient, download: Download, taken: int, largest: int) -> int:
        url = download.url
        for _ in range(MOST_REDIRECTS + 1):
            async with client.stream("GET", url, follow_redirects=False) as response:
                if response.next_request is None:
                    return await _save(response, download, taken, largest)
                if not self._allows(url := response.next_request.url):
                    raise _refusal(download.name, Text("it redirects to a URL that is not on a --media-host"))
        raise _refusal(download.name, Text("it redirects more than {count} times", count=MOST_REDIRECTS))


async def _save(response: httpx.Response, download: Download, taken: int, largest: int) -> int:
    def check(size: int) -> None:
        if taken + size > largest:
            cause = Text("it is over --max-upload, {limit}", limit=format_size(largest))
            raise _refusal(download.name, cause, "too_large")

    if response.status_code != httpx.codes.OK:
        raise _refusal(download.name, Text("its host answered with status {status}", status=response.status_code))
    check(int(response.headers.get("content-length", 0)))
    with download.target.open("wb") as file:
        async for chunk in response.aiter_raw():
            check(file.tell() + len(chunk))
            file.write(chunk)
        return file.tell()


def _refusal(name: str, cause: str, code: Code = "invalid_request") -> UserError:
    return UserError("'{name}' cannot be fetched: {cause}.", code, name=name, cause=cause)
