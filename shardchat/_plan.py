"""Planning, which loads nothing."""

from typing import Unpack

from ._options import Options, StrPath, settings_of
from ._results import Plan, Suggestion, as_plan
from .models.environment import read_variables
from .models.hardware import gpus
from .models.hardware.cards import Card
from .models.settings import Settings


def plan(model: StrPath | None = None, cards: str | None = None, **options: Unpack[Options]) -> Plan:
    """Work out where a model would go, from its config alone. The first call imports torch.

    Args:
        model: A hub id or a folder. The default is the one that `load` would choose.
        cards: What is free on cards that you need not have, as in "24GiB,2x8GiB". The default is this machine's.
        options: Any flag of `shardchat plan`, such as `quantize="8bit"`.

    A model that does not fit is no error: `fits` is then false, and the first note says what would fit.
    """
    settings = settings_of(model, options)
    found = _cards(settings, cards)
    from .models.planning import make_plan

    return as_plan(make_plan(settings, found)[1].summary().to_json())


def suggest(cards: str | None = None, **options: Unpack[Options]) -> list[Suggestion]:
    """The best listed models that fit, the largest first, or an empty list. The arguments are as for `plan`."""
    settings = settings_of(None, options)
    found = _cards(settings, cards)
    from .models import suggestions

    return [*map(Suggestion, suggestions.suggest(settings, found).to_json()["suggestions"])]


def _cards(settings: Settings, cards: str | None) -> list[Card]:
    settings.check_one_machine(planning=True)
    return gpus.cards_to_plan_for(settings, read_variables(["cards"]).get("cards") if cards is None else str(cards))
