"""English and Simplified Chinese.

The code is written in English. zh.json translates the page's labels, and the sentences of notes and errors, in
which `{}` stands for a value. Those are translated only as they are shown, so a saved one follows the browser too.
"""

import functools
import json
import re
from pathlib import Path

LANGUAGES = ("en", "zh")


def preferred(accept_language: str) -> str:
    """Browsers list their languages in the order of preference."""
    offered = (word.strip()[:2].lower() for word in accept_language.split(","))
    return next((language for language in offered if language in LANGUAGES), "en")


class Translator:
    def __init__(self, language: str) -> None:
        self.language = language
        path = Path(__file__).with_name(f"{language}.json")
        self.catalogue: dict[str, str] = {} if language == "en" else json.loads(path.read_bytes())

    def __call__(self, label: str, *values: object) -> str:
        """One of the page's own labels."""
        return self.catalogue.get(label, label).format(*values)

    def message(self, text: str) -> str:
        """A finished note or error, which may be several sentences, one inside another."""
        for pattern, translation in self._sentences:
            text = pattern.sub(lambda found, form=translation: form.format(*found.groups()), text)  # type: ignore[misc]
        return text.replace("。 ", "。")

    @functools.cached_property
    def _sentences(self) -> list[tuple[re.Pattern[str], str]]:
        """The longest first, so that no phrase is taken out of a sentence that has its own translation."""
        english = [key for key in self.catalogue if key.count(" ") > 1 or key.endswith(".")]
        patterns = []
        for key in sorted(english, key=len, reverse=True):
            pattern = re.escape(key).replace(r"\{\}", "(.{0,400}?)")
            pattern = re.sub(r"^\(\.\{0,400\}\?\)", lambda _: "^(.{0,400}?)", pattern)
            ending = r"(?=\.?$)" if key.endswith("{}") else r"(?= |$)" if key.endswith(".") else ""
            patterns.append((re.compile(pattern + ending), self.catalogue[key]))
        return patterns
