"""Drops an API client that has stopped reading its answer. Uvicorn by itself would wait for it for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def dropping_idle_readers(seconds: float) -> type[asyncio.Protocol]:
    """A video player stops reading while it is paused, so the page's connections are left alone."""

    class Protocol(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            if self.scope and "/v1/" in self.scope["path"]:
                self._timer = self.loop.call_later(seconds, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._timer:
                self._timer.cancel()

    return Protocol
