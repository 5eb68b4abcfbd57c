"""A multiple-choice question: its options as tables hold them, and the one that a table's answer or a model's names."""

import ast
import contextlib
import json
import re
import string
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import UserError

Choices = dict[str, str]  # each option's text by its letter. The text is empty where it is not known

LETTERS = string.ascii_uppercase
ANY_LETTER: Choices = dict.fromkeys("ABCDEFGHIJ", "")
INSTRUCTION = "Answer with the letter of the correct option."
LONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?[.:。!]?")
LETTERED = re.compile(r"(?:[(\[]([A-Z])[)\]][.:]?|([A-Z])(?:[):、]|\.(?![A-Za-z]\.)))\s*(.+)", re.DOTALL)
IN_A_QUESTION = re.compile(r"(?<![^\s,;:])(?:\(([A-Z])\)|([A-Z])[.):、])\s*")
QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""")


def parsed_list(cell: Any) -> Any:
    """Reads a list or an object that a table holds as text. Any other value stays as it is."""
    if not isinstance(cell, str) or cell.strip()[:1] + cell.strip()[-1:] not in ("[]", "{}"):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        if not QUOTED.sub("", cell).strip("[] \n"):  # NumPy writes no commas, so Python would join the strings
            return [ast.literal_eval(one) for one in QUOTED.findall(cell)]
        return ast.literal_eval(cell.strip())
    return cell


def read_choices(cell: Any) -> Choices:
    """Takes a list, an object by letter, ARC's `label` and `text`, or a text that has its own letters."""
    given = parsed_list(cell)
    if isinstance(given, Mapping) and "text" in given:
        given = given["text"]
    if isinstance(given, Mapping) and all(str(key).upper() in ANY_LETTER for key in given):
        return {str(key).upper(): str(text).strip() for key, text in given.items() if text is not None}
    if isinstance(given, str) and (found := choices_in(given)):
        return found
    if not isinstance(given, list | tuple) or len(given) > len(LETTERS):
        raise UserError("The options are not a list of up to 26 texts: {value}.", value=repr(cell)[:80])
    choices = {letter: str(text).strip() for letter, text in zip(LETTERS, given, strict=False) if text is not None}
    split = [split_letter(text) for text in choices.values()]
    return dict(split) if [letter for letter, _ in split] == list(choices) else choices


def split_letter(text: str) -> tuple[str, str]:
    """Parts "B. Paris" or "(B) Paris" into the letter and the words. Any other text has no letter."""
    found = LETTERED.fullmatch(text)
    return (found[1] or found[2], found[3]) if found else ("", text)


def choices_in(question: str) -> Choices:
    """Finds the options that a question lists itself, as A, B and so on."""
    marks: list[re.Match[str]] = []
    for mark in IN_A_QUESTION.finditer(question):
        letter = mark[1] or mark[2]
        if letter == LETTERS[len(marks) % len(LETTERS)]:
            marks.append(mark)
        elif letter == "A" and len(marks) == 1:
            marks = [mark]
    ends = [*(mark.start() for mark in marks[1:]), len(question)]
    texts = [question[mark.end() : end].partition("\n")[0].strip(" ,;") for mark, end in zip(marks, ends, strict=False)]
    return dict(zip(LETTERS, texts, strict=False)) if len(texts) > 1 else {}


def say_choices(question: str, choices: Choices) -> str:
    """Words the options that follow a question, unless it lists them already."""
    if not choices or choices_in(question) == choices:
        return ""
    lines = [f"{letter}. {text}" for letter, text in choices.items()]
    return "\n".join(["Options:", *lines, INSTRUCTION])


def readings(answer: Any, choices: Choices) -> dict[str, str]:
    """Gives each way in which a table's answer can name options, with their letters. The likeliest way comes first."""
    text = plain(str(answer))
    letters = list(choices)
    number = int(float(text)) if re.fullmatch(r"\d{1,2}(\.0)?", text) else -1
    found = {"letter": _by_letter(text, choices)}
    if isinstance(answer, str):
        found["text"] = ""  # which keeps its place before the indexes
    found["index"] = letters[number] if 0 <= number < len(letters) else ""
    found["text"] = _by_text(text, choices)
    found["place"] = letters[number - 1] if 0 < number <= len(letters) else ""
    found["letters"] = several_letters(text, choices)
    return {way: letter for way, letter in found.items() if letter}


def _by_letter(text: str, choices: Choices) -> str:
    if (lone := LONE.fullmatch(text)) and lone[1].upper() in choices:
        return lone[1].upper()
    letter, words = split_letter(text)
    return letter if letter in choices and squeezed(words) == squeezed(plain(choices[letter])) else ""


def _by_text(text: str, choices: Choices) -> str:
    wanted = squeezed(text)
    return next((letter for letter, words in choices.items() if words and squeezed(plain(words)) == wanted), "")


def several_letters(text: str, choices: Choices) -> str:
    """Reads "A, C" or "CA" as "AC", for a question that has several right options."""
    letters = re.sub(r"\band\b|[\s,.()、和]", "", text)
    is_several = len(set(letters)) == len(letters) > 1 and set(letters) <= choices.keys()
    return "".join(sorted(letters)) if is_several else ""


def plain(text: str) -> str:
    """Removes what is only typography: wide forms, bold and code marks, and LaTeX's own."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"\\(?:text|math)(?:bf|rm|it)?\{([^{}]*)\}", r"\1", text)
    return re.sub(r"\*\*|`|\\[()\[\],!]|\\(?=[% ])|\$(?!\d)", "", text).strip()


def squeezed(text: str) -> str:
    """Removes case, spaces except between two digits, and a final full stop."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(re.sub(r"[.。]\Z", "", text.casefold()).split()))


# An answer is read by its mentions of the options. The words just before and after a mention say what it is worth.
NEAR = 60  # characters
FILLER = r"""(?:[\s:=(\["'“”*是为择]|\b(?:the|option|choice|letter|therefore|clearly|most|likely|probably)\b|应该)*"""
ANSWER_IS = (
    r"(?:\banswer\b(?:[^.:\n]{0,30}?\b(?:is|be)\b)?|\b(?:option|choice|one)(?: is\b| would be\b|\s*:)"
    r"|\b(?:choose|pick|select|(?:go|going) with)\b|答案|正确选项|选项是|选(?!项))"
)
DECLARES = re.compile(rf"{ANSWER_IS}{FILLER}\Z", re.IGNORECASE)
CONFIRMS = re.compile(
    r"\W*(?:is|would be|seems)(?: the)? (?:correct|right\b|best|answer|most)|\W*是?正确", re.IGNORECASE
)
DENIES = re.compile(
    rf"(?:\b(?:not|cannot|neither|nor|unlike|except|than|instead of|rules? out|eliminates?)\b|n't|不是|不选|排除|而非"
    rf"|\b(?:wrong|incorrect) (?:answer|option|choice)s?(?: is| are)?|\bif the answer (?:is|were))"
    rf"(?: (?:be|choose|pick|select|a|an)\b)?{FILLER}\Z",
    re.IGNORECASE,
)
REJECTS = re.compile(
    r"[^\w\n.]*(?:(?:,|and|or|[A-J])\s*)*(?:(?i:is|are|was|seems|would be) (?:also )?(?:not|wrong|incorrect|false|unl)"
    r"|(?:is|does|can|would)(?:n?'t| ?not)|是?错|不正确|不对)"
)
HEDGE = re.compile(
    r"[\s)\]]*(?:,|/|&|,? ?(?:or|and)\b(?: maybe| perhaps)?|或者?|和|、)\s*(?:option |an? |the )?[(\[]?", re.IGNORECASE
)
# A bare letter after any other word belongs to a name, as in "vitamin C".
BEFORE_A_LETTER = re.compile(
    r"(?:\A|[^\sA-Za-z0-9]|\n|'s|\b(?:is|be|was|are|option|choice|letter|answer|think|say|guess|believe|choose|pick"
    r"|select|with|for|to|that|so|but|and|or|nor|not|either|between|therefore|thus|hence|then|maybe|perhaps|\w+ly))s?"
    r"\s*\Z",
    re.IGNORECASE,
)
STANDALONE = re.compile(
    r"(?<![A-Za-z0-9°/.-])(?<![A-Za-z]')[A-Za-z](?![A-Za-z0-9+#]|[-'.][A-Za-z]\b|-\w|'[a-z])|(?<=[A-Z]/)[A-Z]\b"
)
AS_A_WORD = re.compile(r" (?!(?:is|because|since|as|or|and|seems|fits|matches|best)\b)[a-z0-9_]")  # after "A" or "I"


class Mention(NamedTuple):
    start: int
    end: int
    letter: str
    is_letter: bool  # and else it is the option's words


def chosen(answer: str, choices: Choices) -> str:
    """Gives the letter of the one option that an answer chooses, or an empty text. The answer is `plain`."""
    if letter := _by_letter(answer, choices) or _by_text(answer, choices):
        return letter
    mentions = [one for one in _mentions(answer, choices) if not _is_rejected(answer, one)]
    letters = [one for one in mentions if one.is_letter]
    heads = [one for one in letters if _heads_a_line(answer, one)]
    is_a_list = len({one.letter for one in heads}) > 1
    declared = [one for one in mentions if _is_declared(answer, one)]
    if mentions and _is_last_line(answer, mentions[-1]) and (not is_a_list or _repeats(mentions[-1], heads)):
        declared.append(mentions[-1])
    if not declared and heads and not is_a_list and heads[0] == mentions[0] and heads[0].start <= 1:
        declared = heads[:1]
    if declared:
        is_hedged = any(_are_alternatives(answer, declared[-1], other) for other in mentions)
        return "" if is_hedged else declared[-1].letter
    named = {one.letter for one in letters or mentions}
    return named.pop() if len(named) == 1 else ""


def _mentions(answer: str, choices: Choices) -> list[Mention]:
    """Longer options are found first, so that neither "car" in "red car" nor "E" in "E. coli" counts."""
    found: list[Mention] = []
    rest = answer
    for letter, text in sorted(choices.items(), key=lambda option: -len(option[1])):
        words = plain(text).rstrip(".。")
        if not words or LONE.fullmatch(words):
            continue
        pattern = rf"(?<![A-Za-z0-9-])(?<!\d[.,]){re.escape(words)}(?![A-Za-z0-9-]|[.,]\d)"
        for match in list(re.finditer(pattern, rest, re.IGNORECASE)):
            found.append(Mention(match.start(), match.end(), letter, False))
            rest = rest[: match.start()] + "_" * len(match[0]) + rest[match.end() :]
    merged: list[Mention] = []
    for one in sorted([*found, *_letters(rest, choices)]):
        last = merged[-1] if merged else None
        is_own_words = last and last.letter == one.letter and last.is_letter != one.is_letter
        if last and is_own_words and re.fullmatch(r"[^\w\n]*", answer[last.end : one.start]):
            merged[-1] = last._replace(end=one.end, is_letter=True)
        else:
            merged.append(one)
    return merged


def _letters(text: str, choices: Choices) -> Iterator[Mention]:
    for match in STANDALONE.finditer(text):
        if (letter := match[0].upper()) not in choices:
            continue
        before = text[max(0, match.start() - NEAR) : match.start()]
        after = text[match.end() : match.end() + NEAR]
        if match[0].islower():
            is_option = after.startswith(")") or bool(DECLARES.search(before) and re.match(r"[.,\n]|\Z", after))
        else:
            is_word = letter in "AI" and AS_A_WORD.match(after) and not before.lower().endswith(("option ", "choice "))
            is_option = bool(BEFORE_A_LETTER.search(before)) and not is_word
        if is_option:
            yield Mention(match.start(), match.end(), letter, True)


def _is_rejected(answer: str, one: Mention) -> bool:
    return bool(DENIES.search(answer, max(0, one.start - NEAR), one.start) or REJECTS.match(answer, one.end))


def _is_declared(answer: str, one: Mention) -> bool:
    return bool(DECLARES.search(answer, max(0, one.start - NEAR), one.start) or CONFIRMS.match(answer, one.end))


def _line_before(answer: str, one: Mention) -> str:
    return answer[answer.rfind("\n", 0, one.start) + 1 : one.start]


def _heads_a_line(answer: str, one: Mention) -> bool:
    return not _line_before(answer, one).strip(" -*#([")


def _is_last_line(answer: str, one: Mention) -> bool:
    return "\n" in answer and _heads_a_line(answer, one) and not answer[one.end :].strip(" )].。!*")


def _repeats(last: Mention, heads: list[Mention]) -> bool:
    """Whether a last line comes after a list of the options, and is not that list's last entry."""
    return any(one.letter >= last.letter and one != last for one in heads)


def _are_alternatives(answer: str, one: Mention, other: Mention) -> bool:
    first, second = sorted((one, other))
    is_alike = one.letter != other.letter and one.is_letter == other.is_letter
    return is_alike and bool(HEDGE.fullmatch(answer, first.end, second.start))
