"""Fetches the media that a request names by URL, from the hosts of --media-host and from no other."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import httpx

from models import __version__
from models.errors import Code, UserError, gist
from models.settings import Settings, split_host
from models.utils.i18n import Text
from models.utils.units import format_size

PORTS = {"http": 80, "https": 443}
MOST_REDIRECTS = 5
HEADERS = {"user-agent": f"shardchat/{__version__}", "accept-encoding": "identity"}


@dataclass(frozen=True)
class Download:
    url: httpx.URL
    target: Path
    name: str
    attachment: int  # the frames of one list share it, and its limit on size


class MediaHosts:
    def __init__(self, hosts: Iterable[str]) -> None:
        self._hosts = {split_host(host) for host in hosts}

    def check(self, address: str, name: str) -> httpx.URL:
        """Parsed by the library that will connect, so that the two cannot disagree about its host."""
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

    async def fetch(self, downloads: list[Download], settings: Settings) -> None:
        """All of them within --time-limit."""
        sizes, download = dict.fromkeys((one.attachment for one in downloads), 0), downloads[0]
        client = await asyncio.to_thread(httpx.AsyncClient, headers=HEADERS, timeout=settings.hang_timeout)
        try:
            async with client, asyncio.timeout(settings.time_limit):
                for download in downloads:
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
