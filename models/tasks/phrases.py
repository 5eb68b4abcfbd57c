"""Reads short phrases: a model's yes or no, what a user is looking for, and in which language.

A word counts only where it is the whole of what it seems to be. 对不起 begins as a yes does, and "WHO logo" as a
question does.
"""

import re
import unicodedata
from typing import NamedTuple

# The answer.
ALONE = r"(?=\s*(?:[^\w\s]|$))"
LEAD_IN = re.compile(r"[\W_Ġ]*(?:(?:(?:my |the )?answer(?: is)?|答案是?|回答)\W*)?", re.I)
YES = re.compile(
    rf"yes\b|(?:yeah|yep|true|ja|oui|sí|да|はい|네|예|[是对對有]的?|没错|不错){ALONE}"
    r"|[是有](?:[一两二三四五六七八九几\d][^点些定]|人)|有(?![可些点关时没无待误限一])\w",
    re.I,
)
NO = re.compile(
    rf"no\b|(?:nope|false|nein|non|нет|いいえ|아니[요오]|否|不|不对|无|没){ALONE}|不是|不包?含|不存在|[没沒]有|[没未]发现",
    re.I,
)
UNDECIDED = re.compile(
    r"\b(?:no (?:idea|way|clue|comment|sé|puedo|(?:image|picture|photo)(?! of))|not (?:\w+ )?(?:sure|certain))\b"
    r"|n[o'’]t know|(?:can(?:no|['’])t|(?:unable|not able|hard|impossible) to) (?:tell|say|determine|judge|be sure)"
    r"|\b(?:yes ?(?:[|/,]|or|and) ?no|no ?(?:[|/]|or|and) ?yes)\b(?! \w)|^\W*(?:sorry|i['’]m sorry|maybe|perhaps)"
    r"|[不没无]\w{0,3}(?:确定|知道|清楚|判断|把握|办法|足够)|看不清|对不起|抱歉|不好意思|可能|也许",
    re.I,
)

# What is looked for.
QUOTED = re.compile(r"\"[^\"]*\"|“[^”]*”|《[^》]*》|「[^」]*」|(?<!\w)'[^']*'(?!\w)")
AUXILIARY = r"(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would|should)"
YES_OR_NO = re.compile(
    rf"(?:^|, ){AUXILIARY} (?:there|the|this|that|these|those|it|he|she|they|you|an?|any\w*|some\w+)\b"
    r"|[吗嗎]\W*$|是否|(?P<verb>[有是在])[没不](?P=verb)",
    re.I,
)
QUESTION_WORD = re.compile(
    r"\W*(?:(?:at|in|on|for|from) )?(?P<word>when|where|who|whose|what|which|why|how)\b(?!-)(?P<rest>.*)", re.I | re.S
)
# What follows a question word in a question, and not in a name.
PREDICATE = re.compile(
    rf"^['’]s\b|\b{AUXILIARY}\b|^ (?:many|much|long|often|far|fast|time|colou?r|kind|type|way)\b|\w{{2}}ed\b"
    r"|\b(?:took|takes|came|comes|left|leaves|went|goes|stole|broke|put|got|ran|rang|fell|ate|drove|brought|hit)\b"
    r"|\b(?:happens|enters|arrives|opens)\b|^ \w+s (?:the|an?|my|our)\b",
    re.I,
)
OPEN_ELSEWHERE = re.compile(
    r"(?<![不没])(?:什么|怎么|多少|多久)|何时|几点|哪(?!吒)|谁|为何|如何|几.*\?$"
    r"|^\W*(?:wann|wo|wer|warum|cuándo|dónde|quién|qué|quand|où|qui|pourquoi|когда|где|кто|почему)\b.*\?$"
    r"|(?:いつ|どこ|誰(?!か)).*\?$",
    re.I,
)
IS_IT_THERE = re.compile(
    r"(?:is there|are there|do you see|can you see) (.+?)(?: in th\w+ \w+)?\??"
    r"|(?:\w{1,3}[中里])?(?:有没有|是否有|有)(.+?)吗?\??",
    re.I,
)


class Language(NamedTuple):
    """A language in which a model can be tested."""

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


def is_undecided(answer: str) -> bool:
    """Whether an answer says that the model cannot tell."""
    return bool(UNDECIDED.search(answer))


def yes_or_no(answer: str) -> bool | None:
    """True or False for an answer that begins with a yes or a no and does not take it back, and else None."""
    if is_undecided(answer):
        return None
    said = LEAD_IN.sub("", answer, count=1).replace("_", " ")
    if YES.match(said):
        return True
    return False if NO.match(said) else None


def _own_words(text: str) -> str:
    """A text without what it quotes, such as the words on a sign."""
    return QUOTED.sub("x", unicodedata.normalize("NFKC", text)).strip()


def is_question(text: str) -> bool:
    words = _own_words(text)
    return words.endswith("?") or bool(YES_OR_NO.search(words))


def is_open_question(text: str) -> bool:
    """Whether a text asks for more than a yes or a no."""
    words = _own_words(text)
    if YES_OR_NO.search(words):
        return False
    if not (found := QUESTION_WORD.match(words)):
        return bool(OPEN_ELSEWHERE.search(words))
    if found["word"].isupper() and not words.isupper():  # an acronym, unless a verb follows
        return bool(re.match(rf" {AUXILIARY}\b", found["rest"]))
    is_title = not words.isupper() and bool(re.match(r"(?:['’]s)? (?:to |an? |the )?[A-Z]\w+", found["rest"]))
    return words.endswith("?") or (not is_title and bool(PREDICATE.search(found["rest"])))


def thing_in(text: str) -> str:
    """The thing that a text looks for. It is empty for a question about a state, such as whether a door is open."""
    if not is_question(text):
        return text
    asked = IS_IT_THERE.fullmatch(unicodedata.normalize("NFKC", text))
    return asked[1] or asked[2] if asked else ""


def language_of(phrase: str) -> Language:
    """A phrase's language, as far as its script or its article tells. Any other phrase is taken to be English."""
    return next((one for one in LANGUAGES if re.search(one.sign, phrase, re.I)), ENGLISH)
