"""The one way to a model, for the page, the API, the commands and Python."""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection

from ..backends.base import CONTEXT_IF_UNKNOWN, Backend
from ..backends.local import LocalBackend
from ..conversation import Request
from ..errors import UserError
from ..hardware.cards import imagined
from ..hardware.utilization import Utilization
from ..index.embedder import ROOM_ON_A_CARD
from ..media.loader import MediaLoader
from ..notes import Note
from ..settings import Settings
from ..utils.cache import Cache
from .answer import Answer
from .media import MediaService
from .supervisor import Room, Supervisor

MakeBackend = Callable[[Settings, MediaLoader], Backend]
log = logging.getLogger("shardchat")


def make_backend(settings: Settings, loader: MediaLoader) -> Backend:
    """The others are imported late, since the `openai` package takes a second."""
    if settings.backend == "local":
        return LocalBackend(settings)  # its worker has a loader of its own
    from ..backends.remote import RemoteBackend
    from ..backends.vllm import VllmBackend

    return (VllmBackend if settings.backend == "vllm" else RemoteBackend)(settings, loader)


@functools.lru_cache
def _sees(settings: Settings) -> str:
    from ..planning import preview  # late, since importing shardchat must not import numpy

    with contextlib.suppress(UserError):  # loading it will say what is wrong
        if settings.model:
            return preview(settings.without("context", "device_map", "placement"), imagined("80GiB")).footprint.sees
    return ""


class Manager(Supervisor):
    """A supervised backend, together with this process's media services."""

    def __init__(
        self,
        settings: Settings,
        make_backend: MakeBackend = make_backend,
        cache: Cache | None = None,
        media: MediaService | None = None,
        room: Room | None = None,
    ) -> None:
        """A model that is served beside another takes that one's `media`, and shares its `room`."""
        self._owns_media = media is None
        self.media = media or MediaService(settings, cache or Cache())
        self.loader, self.cache = self.media.loader, self.media.cache
        self.utilization = Utilization()
        if self._owns_media:
            self.media.embedder.roomy_cards = self._roomy_cards
        super().__init__(settings, lambda settings: make_backend(settings, self.loader), self.media, room or Room())

    def _roomy_cards(self) -> list[int]:
        """The cards on which the plan leaves room for the index model, the roomiest first."""
        plan = self.backend.plan if self.backend and self.settings.backend == "local" else None
        shares = sorted(plan.shares if plan else (), key=lambda share: -share.room)
        return [one.card.gpu for one in shares if one.card.gpu != "cpu" and one.room >= ROOM_ON_A_CARD]

    @property
    def notes(self) -> list[Note]:
        """The notes about the model and its placement."""
        backend = self.backend
        return list(backend.notes) if backend else []

    @property
    def context(self) -> int:
        """The context in tokens, or a cautious guess where it is not known."""
        backend = self.backend
        return backend.safe_context if backend else self.settings.context or CONTEXT_IF_UNKNOWN

    @property
    def sees(self) -> str:
        """What the model can be shown, also before it is loaded. It is empty where that is not known."""
        if plan := self._last and self._last.plan:
            return plan.footprint.sees
        return "" if self.settings.is_remote else _sees(self.settings)

    @property
    def requests(self) -> int:
        """How many are running or waiting."""
        return len(self.admission.answers)

    def check(self, request: Request) -> None:
        """Refuses at once what `submit` would refuse for its size."""
        self.admission.check(request)

    def submit(self, request: Request, prefetch: Answer | None = None) -> Answer:
        return self.admission.submit(request, prefetch=prefetch)

    def prefetch(self, request: Request) -> Answer | None:
        return self.admission.prefetch(request)

    def forget(self, scopes: Collection[str]) -> None:
        """Deletes all that is cached for these conversations, scans or users."""
        if not self.cache.forget(scopes):
            log.warning("What is cached for a deleted conversation cannot be removed: %s", self.cache.failure)
        self.forget_in_model(scopes)

    def forget_in_model(self, scopes: Collection[str]) -> None:
        """Deletes only what the model holds for them, and leaves the cache that all models share."""
        if scopes and (backend := self.backend):
            backend.forget(frozenset(scopes))

    def close(self) -> None:
        super().close()
        if self._owns_media:
            self.media.close()
