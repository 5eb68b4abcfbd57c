"""English and Simplified Chinese. Text is translated only as it is shown, so a saved note follows the browser too."""

import functools
from collections.abc import Mapping
from pathlib import Path

from babel.messages.pofile import read_po

from models.utils.i18n import Text
from webapp.http.field_names import with_labels

LANGUAGES = ("en", "zh")
LOCALE = Path(__file__).with_name("locale")


def preferred(accept_language: str) -> str:
    """Browsers list their languages in the order of preference."""
    offered = (word.strip()[:2].lower() for word in accept_language.split(","))
    return next((language for language in offered if language in LANGUAGES), "en")


class Translator:
    def __init__(self, language: str) -> None:
        self.language = language
        self.catalogue: dict[str, str] = {}
        if language != "en":
            with (LOCALE / f"{language}.po").open("rb") as file:
                self.catalogue = {str(one.id): str(one.string) for one in read_po(file) if one.id and one.string}

    def __call__(self, template: str, /, **values: object) -> str:
        """Translates one of the page's own labels, or a Text that was made elsewhere."""
        text = Text(template, **values)
        return text.translate_with(lambda english: with_labels(self._gettext(english), self._gettext))

    def _gettext(self, english: str) -> str:
        return self.catalogue.get(english, english)


translator = functools.cache(Translator)


def translator_for(headers: Mapping[str, str]) -> Translator:
    return translator(preferred(headers.get("accept-language", "")))
