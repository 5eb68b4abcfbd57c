"""The models that a server offers. Each has a manager of its own, and all share the cards and the media services."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ..checkpoints import disk
from ..checkpoints.catalogue import MODELS
from ..checkpoints.checkpoint import Checkpoint
from ..errors import UserError
from ..hardware.cards import Card
from ..notes import listed
from ..settings import ExtraModel, Generation, Settings
from ..utils.cache import Cache
from .answer import Answer
from .manager import MakeBackend, Manager
from .residency import Residency


@dataclass(frozen=True)
class Offer:
    manager: Manager
    extra: ExtraModel | None = None  # None for the default model

    @property
    def key(self) -> str:
        """Names it in what is stored. The default is "", since that may be switched."""
        return self.extra.model if self.extra else ""

    @property
    def own_generation(self) -> dict[str, Any]:
        flags = self.extra.flags if self.extra else {}
        return {name: value for name, value in flags.items() if name in Generation.model_fields}

    @property
    def names(self) -> set[str]:
        return {_plain(name) for name in (self.manager.model, self.manager.settings.model) if name}


class Pool:
    def __init__(
        self, settings: Settings, make_backend: MakeBackend, cache: Cache, prepare: Callable[[Manager], None]
    ) -> None:
        """`prepare` is given each manager as it is made. An extra model's settings start from these `settings`."""
        self._settings, self._make_backend, self._prepare = settings, make_backend, prepare
        self._leaving: list[Manager] = []  # no longer on offer, but still answering
        self.residency = Residency(lambda: self.managers)
        self.default = Manager(settings, make_backend, cache, room=self.residency)
        self.offers = [Offer(self.default)]
        prepare(self.default)

    @property
    def managers(self) -> list[Manager]:
        self._leaving = [one for one in self._leaving if not one.has_ended]
        return [*(offer.manager for offer in self.offers), *self._leaving]

    @property
    def answers(self) -> list[Answer]:
        return [answer for manager in self.managers for answer in manager.admission.answers]

    def check(self, extras: Sequence[ExtraModel]) -> None:
        """Refuses a name that is no model, without downloading any weights."""
        for settings in (extra.settings(self._settings) for extra in extras):
            if not settings.is_remote and settings.model and all(one.key != settings.model for one in self.offers):
                Checkpoint.outline(settings.model, settings.revision, settings.base_model, settings.model_dir)

    def offer(self, extras: Sequence[ExtraModel]) -> None:
        """Sets the models besides the default. One that is left out first finishes the requests that it has."""
        wanted = {extra.model: extra.settings(self._settings) for extra in extras}  # which may refuse them all
        present = {offer.key: offer for offer in self.offers[1:]}
        offers = self.offers[:1]
        for extra in {extra.model: extra for extra in extras}.values():
            if extra.model not in present:
                manager = Manager(
                    wanted[extra.model], self._make_backend, media=self.default.media, room=self.residency
                )
                manager.load_on_demand(caps_context="context" not in extra.flags)
                self._prepare(manager)
                present[extra.model] = Offer(manager, extra)
            offers.append(present.pop(extra.model))
        self._leaving += [offer.manager for offer in present.values()]
        self.offers = offers
        for offer in present.values():
            offer.manager.retire()

    def find(self, name: str) -> Offer:
        """Finds what a request names: by its id, or else by the last part of that. An unknown name is the default."""
        plain, offers = _plain(name), self.offers
        if exact := [offer for offer in offers if plain in offer.names]:
            return exact[0]
        ending = [offer for offer in offers if any(_ends_in(one, plain) for one in offer.names)]
        if len({offer.manager.model for offer in ending}) > 1:
            names = listed([offer.manager.model for offer in ending])
            raise UserError("'{name}' could be any of {names}. Give the whole id.", name=name[:200], names=names)
        if ending:
            return ending[0]
        known = (*MODELS, *disk.names_in(self.default.settings.model_dir)) if plain and self.default.model else ()
        if any(_ends_in(_plain(one), plain) for one in known):
            raise self._not_on_offer(name)
        return offers[0]

    def get(self, key: str) -> Offer:
        if found := next((offer for offer in self.offers if offer.key == key), None):
            return found
        raise self._not_on_offer(key)

    def _not_on_offer(self, name: str) -> UserError:
        return UserError(
            "The model '{name}' is not on offer here. These are: {names}.",
            "model_not_found",
            name=name[:200],
            names=listed([offer.manager.model for offer in self.offers]),
        )

    def generation(self, offer: Offer) -> Generation:
        """The server's defaults as they are now, with the model's own flags."""
        return self.default.settings.generation.replace(**offer.own_generation)

    def cards(self, settings: Settings) -> list[Card]:
        """The cards that `settings` names, as they would be with no model loaded."""
        return (self.residency if len(self.managers) > 1 else self.default).cards(settings)

    def for_model(self, offer: Offer, chosen: Generation) -> Generation:
        """Gives a user's settings, with the model's own flags wherever the user has kept the server's default."""
        default = self.default.settings
        own = {name: v for name, v in offer.own_generation.items() if getattr(chosen, name) == getattr(default, name)}
        return chosen.replace(**own)

    def forget(self, scopes: Collection[str]) -> None:
        """Deletes all that is cached for these conversations, scans or users."""
        self.default.forget(scopes)
        for manager in self.managers[1:]:
            manager.forget_in_model(scopes)

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives those that have come so long to finish."""
        deadline, managers = time.monotonic() + seconds, self.managers
        for manager in managers:
            manager.admission.draining = True
        for manager in managers:
            manager.admission.drain(deadline - time.monotonic())

    def close(self) -> None:
        for manager in reversed(self.managers):  # the default is last, since it owns the media services
            manager.close()


def _plain(name: str) -> str:
    return name.strip().lower().rstrip("/")


def _ends_in(name: str, ending: str) -> bool:
    return bool(ending) and f"/{name}".endswith(f"/{ending}")
