"""Every front end words a note in its own terms, and gives no advice that its user cannot follow."""

import ast
import json
import pickle
import re

import pytest

from cli import flags
from models.notes import COMMANDS, Note, Text, as_flag, as_keyword, from_json, listed, option_name
from scripts import translations
from webapp.http.language import Translator
from webapp.http.responses import as_chat_field, as_responses_field, in_api

ENGLISH = Translator("en")
CHINESE = Translator("zh")
FOUND = {(path, node.value) for path, node in translations.first_arguments() if isinstance(node, ast.Constant)}
TEMPLATES = {template for _, template in FOUND}
# The errors of these files end a command or a call in Python, and reach neither the page nor the API.
BEFORE_SERVING = re.compile(r"models/(config|output|tasks/(batch|export))|webapp/store/history")
FLAG = re.compile(r"(?<![\w-])--[a-z]")


def options(template):
    return sorted(re.findall(r"\{@(\w+)(?::([^{}]*)\})?", template))


def without_advice(template):
    return re.sub(r"\[[^\[\]]*\]", "", template)


def test_no_template_spells_out_a_flag():
    for template in TEMPLATES:
        for words in (template, CHINESE.catalogue.get(template, "")):
            assert not FLAG.search(re.sub(r"`(docker|plan) [^`]*`", "", words)), template


def test_every_option_of_a_template_exists_and_takes_its_value():
    [commands] = flags.build_parser()._subparsers._group_actions
    actions = {
        name: one for parser in commands.choices.values() for one in parser._actions for name in one.option_strings
    }
    for name, value in {option for template in TEMPLATES for option in options(template)}:
        if name in COMMANDS:
            assert name in commands.choices and (not value or f"--{value}" in actions)
        else:
            choices = actions[as_flag(name, "")].choices
            assert not (value and choices) or value in choices


@pytest.mark.parametrize("word", [ENGLISH, in_api], ids=["page", "API"])
def test_a_flag_is_shown_only_in_the_sentence_that_says_what_happened(word):
    """There it states a fact, such as a server's limit. In any later sentence it would be advice."""
    for path, template in FOUND:
        if not BEFORE_SERVING.match(path):
            _, _, remedy = word(Text(template)).partition(". ")
            assert not FLAG.search(remedy.replace("`docker run --gpus all`", "")), template


def test_the_chinese_has_the_same_options_and_the_same_advice():
    for template in TEMPLATES:
        chinese = CHINESE.catalogue.get(template) or template
        assert options(chinese) == options(template), template
        assert options(without_advice(chinese)) == options(without_advice(template)), template


def test_every_template_is_given_its_values():
    for path in set(translations.sources()) - {"webapp/page/layout.py"}:  # whose values the browser fills in
        body = ast.parse((translations.ROOT / path).read_bytes()).body
        for call in (one for top in body if getattr(top, "name", "") != "script_words" for one in ast.walk(top)):
            if isinstance(call, ast.Call) and call.args and (path, getattr(call.args[0], "value", None)) in FOUND:
                given = {keyword.arg for keyword in call.keywords}
                wanted = set(re.findall(r"\{(\w+)", call.args[0].value))
                assert None in given or wanted <= given, (path, call.lineno)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (str, "Cut. Use --sampling even. Raise --max-new-tokens or --context. Run `scan --find`."),
        (
            lambda text: text.worded(as_keyword),
            'Cut. Use `sampling="even"`. Raise `max_new_tokens` or `context`. Run `scan(find=...)`.',
        ),
        (ENGLISH, "Cut. Use “Choice of frames: Even”. Raise “Longest answer” or “Context”. Run “Scan”."),
        (lambda text: text.worded(as_chat_field), 'Cut. Use `"sampling": "even"`. Raise `max_tokens`.'),
        (lambda text: text.worded(as_responses_field), 'Cut. Use `"sampling": "even"`. Raise `max_output_tokens`.'),
    ],
)
def test_each_front_end_has_its_own_terms(word, expected):
    note = Text("Cut.[ Use {@sampling:even}.] Raise {@max_new_tokens}[ or {@context}].[ Run `{@scan:find}`.]")
    assert word(note) == expected


def test_options_that_are_chosen_at_run_time_are_worded_too():
    chosen = listed([option_name("quantize", "8bit"), option_name("context", 4096)], " ")
    remedy = Text("[It fits with `{flags}`.]", flags=chosen)
    assert remedy == "It fits with `--quantize 8bit --context 4096`."
    assert ENGLISH(remedy) == "It fits with “Quantization: 8bit” “Context: 4096”."
    assert not FLAG.search(CHINESE(remedy)) and "4096" in CHINESE(remedy)
    assert remedy.worded(as_chat_field) == ""


@pytest.mark.parametrize("name", ["--model", "{@model}", "[{@context}]", "`{name}`", "[a] {0} {"])
def test_a_value_or_a_plain_string_is_never_taken_for_a_piece(name):
    assert ENGLISH("'{name}' was dropped with them.", name=name) == f"'{name}' was dropped with them."
    assert Note.of(name) == Note.of(name).worded(as_chat_field) == ENGLISH(Note.of(name)) == name


def test_a_note_keeps_its_code_level_and_values_in_a_pipe_and_as_json():
    note = Note("{count:,} are lost.{remedy}", "lost", "missed", count=1200, remedy=Text("[ Raise {@context}.]"))
    for arrived in (pickle.loads(pickle.dumps(note)), from_json(json.loads(json.dumps(note.to_json())))):
        assert (arrived, arrived.code, arrived.level) == ("1,200 are lost. Raise --context.", "lost", "missed")
        assert arrived.worded(as_chat_field) == "1,200 are lost."
