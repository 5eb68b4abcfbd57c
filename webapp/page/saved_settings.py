"""Settings that outlast a restart: those that an operator applied for everyone, and each user's own."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from models.errors import UserError
from models.notes import Text, flag, listed, option_name
from models.settings import OF_ONE_MODEL, ExtraModel, Generation, Settings
from webapp.auth.access import NOBODY
from webapp.state import AppState
from webapp.store.history import preferences_row

Chosen = TypeVar("Chosen", bound=Generation)
APPLIED, EXTRA_MODELS = "applied", "extra models"
# When the saved settings no longer load, each of these groups is left out in turn, until the rest load.
MAP, MODEL = {"placement", "device_map"}, {"model", *OF_ONE_MODEL}
LAYOUT = {*MAP, "gpus", "quantize", "dtype", "attention", "context"}
FALLBACKS = (MAP, {*MAP, "gpus"}, LAYOUT, MODEL, MODEL | MAP, MODEL | LAYOUT)
LONGEST_QUOTED = 80  # characters of a value
log = logging.getLogger("shardchat")


def at_start(state: AppState, settings: Settings, given: Collection[str]) -> Settings:
    """The settings last applied in the page, but for those that flags or variables have `given`."""
    stored = {} if state.serving.lock_settings else state.saved.history.settings(APPLIED)
    saved = {name: value for name, value in stored.items() if name != "backend"}
    if stored.get("backend", "local") != settings.backend:  # its model and placement mean nothing to another
        saved = {name: value for name, value in saved.items() if name in Generation.model_fields}
        if "backend" in stored:
            note(
                state,
                Text(
                    "The model and placement that were applied in the page are for another {@backend}, and are not "
                    "used."
                ),
            )
    if "model" in given and settings.model != saved.get("model"):
        saved = {name: value for name, value in saved.items() if name not in OF_ONE_MODEL}
    for name, value in saved.items():
        if name in given and value != getattr(settings, name):
            note(
                state,
                Text(
                    "{flag} {given} overrides {saved}, which was applied in the page.",
                    flag=flag(name),
                    given=_quoted(getattr(settings, name)),
                    saved=_quoted(value),
                ),
            )
    changed = {name: value for name, value in saved.items() if name not in given and value != getattr(settings, name)}
    return settings.replace(**changed)


def extra_models(state: AppState) -> list[ExtraModel]:
    """Gives the models that flags put on offer, and those that an operator has added in the page."""
    added = [] if state.serving.lock_settings else state.saved.history.settings(EXTRA_MODELS).get("added", [])
    flagged = {extra.model for extra in state.serving.extra_model}
    return [*state.serving.extra_model, *(ExtraModel(model=name) for name in added if name not in flagged)]


def offer_models(state: AppState, names: Collection[str]) -> None:
    """Puts these on offer. One that a flag names keeps its own flags, and is back after a restart if it is left out."""
    flagged = {extra.model: extra for extra in state.serving.extra_model}
    state.models.check([ExtraModel(model=name) for name in names if name not in flagged])
    state.models.offer([flagged.get(name) or ExtraModel(model=name) for name in names])
    with state.saved.history.change_settings(EXTRA_MODELS) as saved:
        saved["added"] = [name for name in names if name not in flagged]


def fallbacks(wanted: Settings, settings: Settings) -> Iterator[Settings]:
    """What to try when `wanted` does not load, with ever more of what was saved put back as `settings` has it."""
    tried = [wanted]
    for names in FALLBACKS:
        values = wanted.model_dump(exclude=names, exclude_unset=True)
        other = Settings.parse(values | settings.model_dump(include=names, exclude_unset=True))
        if not any(map(other.loads_like, tried)):
            tried.append(other)
            yield other


def passed_over(wanted: Settings, loaded: Settings, error: UserError) -> Text:
    names = [option_name(name) for name in Settings.model_fields if getattr(wanted, name) != getattr(loaded, name)]
    return Text(
        "These settings saved from the page no longer load, and are passed over: {flags}. {cause}",
        flags=listed(names),
        cause=error,
    )


def offer(models: list[str]) -> Text:
    return Text("These models need no download. Choose one in the settings: {models}.", models=listed(models))


def note(state: AppState, text: Text) -> None:
    log.warning("%s", text)
    state.start_notes.append(text)


def _quoted(value: object) -> str:
    if value is None:
        return Text("the default")
    text = " ".join(str(value).split())
    return f"'{text[:LONGEST_QUOTED]}{'…' * (len(text) > LONGEST_QUOTED)}'"


def save_applied(state: AppState, settings: Settings, names: Collection[str]) -> None:
    with state.saved.history.change_settings(APPLIED) as saved:
        saved |= settings.model_dump(include=set(names))


def applied(state: AppState) -> dict[str, Any]:
    return state.saved.history.settings(APPLIED)


def preferences(state: AppState, owner: str) -> tuple[dict[str, Any], list[Text]]:
    """The generation settings in which a user departs from the defaults, as they were typed.

    One that the server does not take, as when its limits have been lowered since, is left out with a note.
    """
    usable, notes = {}, []
    for name, typed in state.saved.history.settings(preferences_row(owner)).items():
        try:
            generation(state, {name: typed})
        except UserError as error:
            notes.append(Text("A setting that you had saved is passed over. {cause}", cause=error))
        else:
            usable[name] = typed
    return usable, notes


def prefer(state: AppState, owner: str, name: str, typed: Any) -> None:
    """Saves a setting, unless a question would refuse it. One that is put back to the default follows the default."""
    value = getattr(generation(state, {name: typed}), name)
    if owner != NOBODY:
        with state.saved.history.change_settings(preferences_row(owner)) as saved:
            saved[name] = typed if isinstance(typed, str) else value
            if value == getattr(state.manager.settings, name):
                del saved[name]


def follow_defaults(state: AppState, owner: str) -> None:
    """Drops a user's own settings, once they have become the defaults."""
    with state.saved.history.change_settings(preferences_row(owner)) as saved:
        saved.clear()


def as_typed(options: Chosen, typed: Mapping[str, Any]) -> Chosen:
    """Reads the controls of the Generation tab. One that is emptied is automatic, whatever the default is.

    One that shows the default has not been set, so a model that thinks still gets its own values.
    """
    filled = {name: value for name, value in typed.items() if _is_set(name, value)}
    read = options.replace(**filled)
    changed = {name: getattr(read, name) for name in filled if getattr(read, name) != getattr(options, name)}
    return options.without(*(typed.keys() - filled.keys())).replace(**changed)


def generation(state: AppState, typed: Mapping[str, Any]) -> Generation:
    """Gives what was typed, or refuses it. Only an automatic value is lowered to the server's limit."""
    wanted = as_typed(state.manager.settings.generation, typed)
    allowed = state.allowed(wanted)
    if lowered := allowed.say_lowered({name: getattr(wanted, name) for name in typed if _is_set(name, typed[name])}):
        raise UserError(lowered[0])
    return allowed


def generation_of(state: AppState, owner: str, typed: dict[str, Any] | None) -> Generation:
    """The settings for a question. A tab whose panel is not filled in yet gives None, and gets the saved ones."""
    return generation(state, preferences(state, owner)[0] if typed is None else typed)


def _is_set(name: str, typed: Any) -> bool:
    """An empty system prompt is a choice, and an empty number is none."""
    return typed is not None and (name == "system" or bool(str(typed).strip()))
