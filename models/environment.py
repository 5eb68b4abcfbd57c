"""The SHARDCHAT_ variables."""

from collections.abc import Collection
from typing import Any

from pydantic import ValidationError, create_model
from pydantic_settings import BaseSettings, SettingsConfigDict

from .errors import UserError

PREFIX = "SHARDCHAT_"


class Variables(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, case_sensitive=True, validate_default=False
    )


def read_variables(names: Collection[str], switches: Collection[str] = ()) -> dict[str, Any]:
    """Those that are set, by their flags' names. A switch's is a bool, and any other is text, as a flag gives it."""
    fields: dict[str, Any] = {name.upper(): (bool if name in switches else str, None) for name in names}
    try:
        found = create_model("Given", __base__=Variables, **fields)()
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            "Bad value for {name}: '{value}' is neither true nor false.",
            name=f"{PREFIX}{problem['loc'][0]}",
            value=problem["input"],
        ) from None
    return {name.lower(): getattr(found, name) for name in found.model_fields_set}
