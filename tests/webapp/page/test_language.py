"""The Chinese page leaves nothing in English, and translates nothing that is a user's own."""

import ast
import pickle
import re
import string

import pytest

from models.conversation import Progress
from models.errors import UserError, say_stopped
from models.hardware.cards import imagined
from models.media.source import UnreadableError
from models.notes import Text, from_json
from models.planning import make_plan
from models.settings import Settings
from scripts import translations
from webapp.http.language import Translator, preferred

CHINESE = Translator("zh")
NOT_FOR_THE_PAGE = {
    "models/engine/fluency.py",
    "models/hardware/diagnosis.py",
    "models/hardware/toolchain.py",
    "models/engine/trials.py",
    "models/tasks/watch/camera.py",  # the page words an event by its kind
    "models/tasks/watch/watcher.py",
}
FOR_THE_MODEL = "tasks/odds tasks/scan/describer backends/parts tasks/batch/question "
FOR_THE_MODEL += "structured/plain_tools structured/qwen_tools tasks/watch/lookout"
NOT_FOR_THE_PAGE |= {f"models/{name}.py" for name in (*FOR_THE_MODEL.split(), "tasks/batch/markdown")}
NOT_FOR_THE_PAGE |= {"webapp/store/migrations.py", "webapp/page/guard.py"}


def fields(template):
    return {(name, spec) for _, name, spec, _ in string.Formatter().parse(template) if name and name.isidentifier()}


def test_every_template_has_a_translation_with_the_same_fields():
    used = {node.value for _, node in translations.first_arguments() if isinstance(node, ast.Constant)}
    translated = {english for english, chinese in CHINESE.catalogue.items() if chinese}
    assert used <= translated, "run `make locale`, and fill in webapp/http/locale/zh.po"
    assert {english for english, chinese in CHINESE.catalogue.items() if fields(english) != fields(chinese)} == set()


def test_no_template_is_put_together_before_it_is_looked_up():
    built = (ast.JoinedStr, ast.BinOp)
    assert [(path, node.lineno) for path, node in translations.first_arguments() if isinstance(node, built)] == []


def test_no_sentence_is_left_outside_a_template():
    def sentences(node):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or re.match(r"log\w*\.|option$|_text$", called):  # the last is for the model to read
            return
        if isinstance(node, ast.Constant) and re.search(r"[a-z] [a-z]+ [^<]*\.$", str(node.value)):
            yield node.value
        for child in ast.iter_child_nodes(node):
            yield from sentences(child)

    paths = set(translations.sources())
    trees = [ast.parse((translations.ROOT / path).read_bytes()) for path in paths - NOT_FOR_THE_PAGE]
    assert {sentence for tree in trees for sentence in sentences(tree)} - set(CHINESE.catalogue) == set()


def refusal(call):
    with pytest.raises(UserError) as caught:
        call()
    return caught.value.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: make_plan(Settings(model="Qwen/Qwen2-VL-72B-Instruct"), imagined("2x8GiB"))[1].refusal,
        lambda: UserError("'{name}' cannot be used: {cause}.", name="a", cause=UnreadableError("it is empty")).text,
        lambda: say_stopped(Text("the worker hung for {seconds:.0f} seconds", seconds=30)),
        lambda: refusal(lambda: Settings.parse({"context": 3})),
        lambda: refusal(lambda: Settings.parse({"time_limit": "soon"})),
        lambda: Progress("download", 2, 5).text,
    ],
)
def test_sentences_within_sentences_are_translated_after_crossing_a_process(make):
    english = make()
    for arrived in (pickle.loads(pickle.dumps(english)), from_json(english.to_json())):
        assert arrived == english and not re.search(r"[a-z]{2} [a-z]{2}", CHINESE(arrived))


@pytest.mark.parametrize("name", ["Stop", "The model was unloaded.", "{name} {0} 100%", "x" * 500])
def test_a_files_name_stays_as_it_is(name):
    assert CHINESE(Text("'{name}' was dropped with them.", name=name)) == f"“{name}”也随之舍去。"


@pytest.mark.parametrize(
    ("header", "language"), [("zh-CN,zh;q=0.9,en;q=0.8", "zh"), ("de,en;q=0.7,zh;q=0.3", "en"), ("", "en")]
)
def test_the_browsers_preference_decides(header, language):
    assert preferred(header) == language
