"""A model's verdict is worth what its trial on known cases showed."""

from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

import shardchat
from models.index import rivals
from models.index.vectors import PLACE, Moments
from models.results import Reply, TokenLogprob
from models.serving.manager import make_backend
from models.tasks import odds, phrases
from models.tasks.phrases import ENGLISH, language_of
from tests.support import index_model, program
from tests.support.scripted import InProcess
from tests.support.watchman import Watchman, has_red

YES = "Yes|**Yes**|yes there is|Answer: yes|Yes, no doubt|True|yeah|是|是的，有一辆车|有。|有汽车|对，|没错|Ja.|Да"
NO = "No.|_No_|No car is in view|No, I cannot see one|The answer is no|False|否|不是|没有汽车|不，|不包含|Nein|いいえ"
NEITHER = (
    "对不起，我无法判断|对于这张图|不好意思|不确定|不是很清楚|没办法判断|有可能|有点模糊|是否有车|有没有|"
    "No idea|No, I can't tell|"
    "No image was provided|Yes and no|yes/no|Yes, but I'm not sure|NOW this is|Nothing is|not ok|Maybe|No sé|Yesterday"
)


@pytest.mark.parametrize(("answers", "meaning"), [(YES, True), (NO, False), (NEITHER + "|", None)])
def test_only_a_whole_yes_or_no_is_a_verdict(answers, meaning):
    assert [one for one in answers.split("|") if phrases.yes_or_no(one) is not meaning] == []
    assert phrases.yes_or_no("yes|no") is None


@pytest.mark.parametrize("text", ["对不起，我无法判断", "对于这张图"])
def test_the_odds_of_a_token_that_begins_another_word_do_not_count(text):
    first = TokenLogprob("对", -0.1, (TokenLogprob("否", -5),))
    assert odds.Verdict.of(Reply(text=text, logprobs=[first])) == odds.Verdict(None, None)


def test_a_name_that_begins_as_a_question_does_is_a_thing():
    things = "WHO logo|who logo|WHO logo?|How to Train Your Dragon poster|Where's Wally book|哪吒玩偶|《谁是卧底》海报|"
    things += (
        "不怎么亮的灯|a sign that says 'why?'|a man who is running|When it rains, is the gate open?|门口有什么人吗？"
    )
    questions = "When does it leave?|who took the parcel|WHO is there?|how many cars|what happened|WHO WAS HERE|Who?|"
    questions += "车什么时候离开|谁拿了包裹？|有几辆车？|Wo ist das Auto?"
    assert [one for one in things.split("|") if phrases.is_open_question(one)] == []
    assert [one for one in questions.split("|") if not phrases.is_open_question(one)] == []


def test_a_question_needs_no_question_mark():
    assert odds.question("Is the door open").startswith("Is the door open ")
    assert odds.question("can of beans").startswith("Does this image contain can of beans?")
    texts = ["有汽车吗", "画面中有没有狗？", "is there a cat", "门开着吗", "Is the door open"]
    assert [*map(phrases.thing_in, texts)] == ["汽车", "狗", "a cat", "", ""]


def test_a_phrase_is_tested_in_its_own_language():
    assert {language_of(one) for one in ("car", "a café", "a sign that says 出口")} == {ENGLISH}
    circles = [language_of(one).shapes[0] for one in ("红色的SUV", "赤い車", "машина", "ein Auto", "un coche")]
    assert circles == ["红色的圆形", "赤い丸", "красный круг", "einen roten Kreis", "un círculo rojo"]


def knows(words, no=0.01, yes=0.99):
    """A judge that sees red and blue, if it is asked with one of these words for them."""

    def judge(text, pictures):
        pixels = pictures[-1]
        leads = {n: pixels[..., n] - np.delete(pixels, n, 2).max(2) for n in (0, 2)}
        seen = [(leads[n] > 120).mean() > 0.004 and pixels.min(2).mean() > 90 for n in (0, 2)]
        return yes if any(word in text and seen[n % 2] for n, word in enumerate(words.split())) else no

    return judge


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return index_model.film(tmp_path_factory.mktemp("judge") / "yard.mp4", 14, red=3.1, green=9.1)


@pytest.fixture(scope="module")
def connected(checkpoint, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    with Watchman() as server, shardchat.connect(server.url, index_model=checkpoint("siglip"), data_dir=data) as model:
        yield server, model


@pytest.fixture
def judged_by(connected, request):
    """Gives the model, whose stored answers are told apart by a system prompt for each test."""
    server, model = connected

    def use(judge):
        server.judge = judge
        return model, {"system": request.node.name}

    return use


@pytest.mark.slow
def test_the_index_stands_in_for_a_model_that_lacks_the_language(judged_by, clip):
    model, own = judged_by(knows("red blue"))
    found = model.scan(clip, find="红", **own)
    assert [one.start for one in found.matches] == [pytest.approx(3.1, abs=0.5)]
    assert "in the language of the question" in found.notes[1] and "The index found these" in found.notes[2]
    state = model.scan(clip, find="门开着吗？", **own)
    assert state.inconclusive and not state.matches and "cannot judge" in state.notes[1]
    assert {one.confirmed for one in model.search("红", clip, **own).results} == {None}


def test_a_model_that_is_sure_in_the_language_has_the_last_word(judged_by, clip):
    model, own = judged_by(knows("red blue 红 蓝"))
    found, absent = (model.scan(clip, find=thing, **own) for thing in ("红", "蓝"))
    assert len(found.matches) == 1 and found.notes[1:] == absent.notes[1:] == []
    assert (absent.matches, absent.inconclusive, absent.nearest) == ([], False, [])


@pytest.mark.parametrize(
    "judge",
    [knows("red blue", 0.03, 0.4), lambda *_: "No", lambda *_: "对不起，我无法判断"],
    ids=["leans", "no", "sorry"],
)
@pytest.mark.slow
def test_no_match_from_an_unsure_model_comes_with_the_nearest_moments(judged_by, clip, judge, tmp_path):
    model, own = judged_by(judge)
    found = model.scan(clip, find="green", output=(report := tmp_path / "report.html"), **own)
    assert found.matches == [] and found.inconclusive and 9 <= found.nearest[0] < 11.2
    assert "does not show that the thing is absent" in str(found.notes) and "nearest moments" in found.notes[-1]
    assert "it may be there" in report.read_text() and "It was not found" not in report.read_text()


@pytest.mark.parametrize("odds_of_yes", [(0.03, 0.37), (0.83, 0.99)], ids=str)
def test_a_range_without_the_thing_has_no_match_and_holds_its_own_nearest_moments(judged_by, clip, odds_of_yes):
    model, own = judged_by(lambda _, pictures: odds_of_yes[bool(has_red(pictures[0]))])
    found = model.scan(clip, find="a red thing", start=7, end=13, **own)
    assert found.matches == [] and found.nearest and all(7 <= time <= 13 for time in found.nearest)


@pytest.mark.slow
def test_the_command_says_so_where_neither_the_model_nor_the_index_can_judge(clip, tmp_path):
    with Watchman() as server:
        server.judge = lambda *_: "Yes"
        flags = ["--backend", server.url, "--data-dir", tmp_path, "--index-model", tmp_path / "none"]
        done = program.run("scan", clip, "--find", "WHO logo", *flags, here=True)
    assert done.stdout.startswith("WHO logo: There is no match, but it may be there")
    assert "cannot judge it" in done.stderr and "The index could not be asked" in done.stderr


@pytest.mark.parametrize(("yes", "is_found"), [(0.2, False), (0.21, False), (0.22, True), (0.4, True)])
def test_a_scan_and_a_search_agree_on_every_frame_around_the_threshold(judged_by, clip, yes, is_found):
    """The drawings get odds of 0.1 and 0.4, which put the threshold at 0.214."""
    on_drawings = knows("red blue", 0.1, 0.4)

    def judge(text, pictures):
        if pictures[0].shape[1] == odds.SIZE[0]:
            return on_drawings(text, pictures)
        return yes if has_red(pictures[0]) else 0.1

    model, own = judged_by(judge)
    matches = model.scan(clip, find="red", **own).matches
    results = model.search("red", clip, **own).results
    assert bool(matches) == is_found and len(results) > 1
    assert [one.confirmed for one in results] == [any(m.start <= one.time < m.end for m in matches) for one in results]


@pytest.mark.slow
def test_the_rivals_are_the_categories_of_coco():
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights as Weights

    assert [name for name in Weights.COCO_V1.meta["categories"][1:] if name != "N/A"] == rivals.NAMES


def index_agrees(thing, logits, is_unaided=False):
    """Judges a frame that is like each text by so many logits."""
    axes = {}

    def embed(texts):
        """Each text has an axis of its own, and a pear is a little like an apple."""
        vectors = np.eye(100)[[axes.setdefault(text, len(axes)) for text in texts]]
        return vectors + 0.01 * embed([rivals.as_caption("an apple")]) if "pear" in texts[0] else vectors

    def moments(vectors):
        return Moments.of(np.zeros(len(vectors), PLACE), vectors)

    index = SimpleNamespace(embed=embed, embed_known=lambda texts: moments(embed(texts)), scale=100)
    frame = sum(embed([rivals.as_caption(text)]) * logit / 100 for text, logit in logits.items())
    return rivals.Rivals(index, thing, is_unaided).agree(moments(frame))[0]


@pytest.mark.parametrize(
    ("thing", "logits", "agrees"),
    [
        ("a pear", {"a pear": 6}, True),
        ("a pear", {"a pear": 6, "a banana": 8}, False),
        ("a pear", {"a pear": 6, "a bicycle": 8}, True),
        ("a pear", {"a pear": 2, "a bicycle": 8}, False),
        ("an animal", {"an animal": 2, "a zebra": 8}, True),
        ("a pear", {"a banana": 3, "a dark picture": 5}, True),
    ],
    ids=["alone", "one of its kind leads", "beside another", "far behind another", "a general word", "in the dark"],
)
def test_the_index_agrees_where_a_thing_holds_its_own_against_its_rivals(thing, logits, agrees):
    assert index_agrees(thing, logits) == agrees


def test_the_index_alone_finds_nothing_in_an_empty_scene():
    assert index_agrees("a car", {"a car": 6, "a plain background": 3}, is_unaided=True)
    assert not index_agrees("a car", {"a car": 3, "a plain background": 6}, is_unaided=True)


def alike(_, pictures):
    reds = [(one[..., 0] - one[..., 1:].max(2) > 120).mean() > 0.004 and one.std() < 40 for one in pictures]
    return 0.99 if reds[0] == reds[1] else 0.01


@pytest.mark.parametrize(
    ("judge", "verdicts"),
    [(alike, [True, False]), (lambda *_: 0.1, [None] * 2), (lambda *_: "No", [None] * 2), (lambda *_: 0.9, [None] * 2)],
    ids=["able", "low odds", "no", "yes"],
)
def test_more_like_this_is_judged_only_by_a_model_that_knows_the_example(judged_by, clip, judge, verdicts):
    model, own = judged_by(judge)
    found = model.search("", clip, like=index_model.scene(index_model.COLOURS["red"]), top=2, **own)
    assert [one.confirmed for one in found.results] == verdicts
    assert any("cannot compare pictures" in note for note in found.notes) == (None in verdicts)


@pytest.mark.parametrize("answer", ["No", "No idea"])
def test_a_model_that_has_never_said_yes_rejects_nothing(judged_by, clip, answer):
    model, own = judged_by(lambda *_: answer)
    assert {one.confirmed for one in model.search("red", clip, **own).results} == {None}


@pytest.mark.slow
def test_the_page_says_that_an_unsure_model_cannot_rule_a_thing_out(clip, checkpoint, tmp_path, person):
    flags = {"media_dir": (clip.parent,), "index_model": str(checkpoint("siglip"))}
    with Watchman() as mock, InProcess(tmp_path, make_backend, backend=mock.url, **flags) as server:
        mock.judge = lambda *_: "No"
        ann = person(server.url)
        ann.button("Server files").click()
        ann.page.get_by_label(clip.name, exact=True).check()
        ann.page.locator("#picker .main").click()
        ann.page.locator("dialog[open] [name=find]").fill("green")
        ann.button("Start the scan").click()
        expect(ann.page.locator(".scan .absent")).to_be_visible(timeout=60_000)
        expect(ann.page.locator(".scan .absent")).to_contain_text("it may be there")
        expect(ann.page.locator(".scan .below")).to_contain_text("nearest moments")
