"""The languages in which a model can be tested, each with its names for the test's drawings."""

import re
from typing import NamedTuple


class Language(NamedTuple):
    sign: str  # a pattern that only a phrase in this language is likely to hold
    shapes: tuple[str, ...]  # a red circle and a blue square. There are none for a language that cannot be tested


ENGLISH = Language(r"^\W*(?:(?:an?|the|is|are|does|do) [a-z]+\b)", ("a red circle", "a blue square"))
LANGUAGES = (
    ENGLISH,
    Language("[\u3040-\u30ff]", ("赤い丸", "青い四角")),
    Language("[\u3400-\u9fff]", ("红色的圆形", "蓝色的正方形")),
    Language("[\uac00-\ud7af]", ("빨간 원", "파란 사각형")),
    Language("[\u0400-\u04ff]", ("красный круг", "синий квадрат")),
    Language("[\u0600-\u06ff]", ("دائرة حمراء", "مربع أزرق")),
    Language("^(?:eine?[mnrs]?|der|das|ist|gibt) |[äöüß]", ("einen roten Kreis", "ein blaues Quadrat")),
    Language("^(?:une|le|les|des|est-ce|y a-t-il) |[àèêçœ]", ("un cercle rouge", "un carré bleu")),
    Language("^(?:una?|el|la|los|las) |[¿ñ]", ("un círculo rojo", "un cuadrado azul")),
    Language("[\u0370-\u1fff]", ()),  # the scripts from Greek to Thai, and Vietnamese
)


def language_of(phrase: str) -> Language:
    """A phrase's language, as far as its script or its article tells. Any other phrase is taken to be English."""
    return next((one for one in LANGUAGES if re.search(one.sign, phrase, re.I)), ENGLISH)
