"""What a model is shown of a conversation. It takes a family's tokenizer and sizing rules, but no weights."""

import threading

import pytest
from PIL import Image

from models.backends.estimate import EstimatedFormat
from models.checkpoints.checkpoint import Checkpoint
from models.conversation import Attachment, Message, Request
from models.errors import UserError
from models.families import family_of
from models.media.fit.fitter import Room, fit, open_files
from models.selection import Selection
from models.settings import Generation
from tests.support import clips
from tests.support.harness import LOADER, user

STORY = "The quick brown fox jumps over the lazy dog, 1 2 3. "
ANSWER = Message("assistant", ("Stripes.",))


@pytest.fixture(scope="module")
def family(checkpoint):
    def family(name):
        found = family_of(Checkpoint.find(str(checkpoint(name))))
        found.open([checkpoint(name)], trust_remote_code=False)
        return found

    return family


@pytest.fixture(scope="module")
def qwen(family):
    return family("qwen2")


def fitted(model, *messages, context=4096, **generation):
    request = Request(messages, Generation(**generation))
    opened = open_files(model, request, LOADER, threading.Event())
    return fit(model, opened, request.generation, Room(context, picture_tokens=256))


@pytest.mark.parametrize("exact", [True, False], ids=["a family", "another server"])
def test_a_second_video_makes_room_for_itself_aloud(exact, qwen, files, tmp_path):
    model = qwen if exact else EstimatedFormat(4096)
    first = fitted(model, question := user(files["long"], "Describe the video."))
    with_photo = fitted(model, question, ANSWER, user(files["photo"], "And this?"))
    assert with_photo.shown[0] == first.shown[0] and not with_photo.notes
    both = fitted(model, question, ANSWER, user(clips.clip(tmp_path / "other.mp4", 60, (336, 196)), "And this?"))
    assert both.shown[0].tokens < first.shown[0].tokens and both.shown[1].tokens > 1000
    assert "sampled again" in both.notes[0]


def test_old_talk_is_dropped_before_the_video_and_the_reply_says_so(qwen, files):
    talk = [user(STORY * 30), Message("assistant", ("Yes.",))] * 3
    prompt = fitted(qwen, user(files["long"], "Describe it."), ANSWER, *talk, user("Well?"))
    assert len(prompt.views) == 1 and len(prompt.ids) < 4096
    assert any("earlier messages were dropped" in note for note in prompt.notes)


def test_the_least_talk_is_dropped(qwen):
    talk = [
        message for n in range(150) for message in (user(f"Question {n}?"), Message("assistant", (f"Answer {n}.",)))
    ]
    prompt = fitted(qwen, *talk, user("Well?"), context=1024)
    kept = len(prompt.messages) - 1
    one_more = fitted(qwen, *talk[-kept - 2 :], user("Well?"))
    assert len(prompt.ids) <= 960 < len(one_more.ids) and prompt.messages[0].text == talk[-kept].text
    assert f"{300 - kept} earlier messages were dropped" in prompt.notes[0]


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "smolvlm"])
def test_a_video_is_sampled_smaller_before_it_is_dropped(family, name, files):
    model, earlier = family(name), [user(files["long"], "Describe it."), ANSWER, user("Why?"), ANSWER]
    whole = fitted(model, *earlier[:1], context=1024).views[0].tokens
    roomy = fitted(model, *earlier, user("7" * 500), context=1024)
    tight = fitted(model, *earlier, user("7" * 750), context=1024)
    for prompt in (roomy, tight):
        assert 0 < prompt.views[0].tokens < whole and len(prompt.ids) <= 960 and "sampled again" in prompt.notes[0]
    assert len(roomy.messages) == 5, "a little talk stays beside it"
    assert tight.views[0].tokens < roomy.views[0].tokens and tight.messages[-1].text == "7" * 750
    assert "'8点20-8点24.mp4' was dropped" in fitted(model, *earlier, user("7" * 945), context=1024).notes[-1]


def test_text_that_is_far_too_long_is_not_tokenized_to_its_end(qwen, monkeypatch):
    read, tokenize = [], qwen.tokenize
    monkeypatch.setattr(qwen, "tokenize", lambda text: read.append(len(text)) or tokenize(text))
    with pytest.raises(UserError, match=r"is about 2997000 tokens long, and the context holds 4096") as caught:
        fitted(qwen, user("汉" * 999_000))
    assert caught.value.code == "context_length_exceeded" and sum(read) < 50_000
    assert len(fitted(qwen, user("汉" * 999_000), ANSWER, user("Well?")).messages) == 1 and sum(read) < 100_000


def test_each_page_of_a_tiff_is_a_picture(qwen, tmp_path):
    pages = [Image.new("RGB", size, "red") for size in ((112, 56), (56, 112), (112, 56))]
    pages[0].save(tmp_path / "scan.tif", save_all=True, append_images=pages[1:])
    prompt = fitted(qwen, user(tmp_path / "scan.tif", "?"))
    assert [(one.index, one.width, one.height) for one in prompt.shown] == [(0, 112, 56), (0, 56, 112), (0, 112, 56)]
    assert len({view.key for view in prompt.views}) == 3, "no page takes another's features"


def test_nothing_is_dropped_or_refused_on_the_strength_of_an_estimate():
    messages = [user(STORY * 500), ANSWER, user(STORY * 500)]
    assert [message.text for message in fitted(EstimatedFormat(), *messages).messages] == [m.text for m in messages]


def test_a_time_range_gets_as_many_frames_as_the_whole_clip_would(qwen, files, tmp_path):
    part = Attachment(clips.clip(tmp_path / "long.mp4", 75), "long.mp4").select(start=60, end=70)
    times = fitted(qwen, user(part, "What happens?"), max_frames=60).shown[0].timestamps
    assert (len(times), times[0], times[-1]) == (60, 60, 70), "ten seconds alone would get twenty"
    with pytest.raises(UserError, match=r"holds nothing of 'long\.mp4'"):
        fitted(qwen, user(Attachment(files["long"], "long.mp4", Selection(start=300)), "?"))


@pytest.mark.parametrize(("bound", "count"), [({"max_frames": 5}, 4), ({"max_frames": 1}, 1), ({"fps": 0.05}, 12)])
def test_upper_bounds_on_what_is_shown_are_kept(qwen, files, bound, count):
    [video] = fitted(qwen, user(files["long"], "?"), max_pixels=10_000, **bound).shown
    assert len(video.timestamps) == count and video.width * video.height <= 10_000


def test_blip2_says_which_one_picture_it_was_shown(family, files):
    prompt = fitted(family("blip2"), user(files["photo"], files["clip"], "What is this?"))
    assert [(shown.index, len(shown.timestamps)) for shown in prompt.shown] == [(1, 1)]
    assert prompt.shown[0].timestamps[0] == pytest.approx(3, abs=0.11)
    assert "only the latest, 'clip.mp4'" in prompt.notes[0] and "middle frame" in prompt.notes[1]


def test_a_text_model_refuses_a_picture_by_its_name(family, files):
    with pytest.raises(UserError, match=r"'photo\.png' cannot be used: text-llama reads text only"):
        fitted(family("text-llama"), user(files["photo"], "?"))


def test_control_tokens_typed_by_a_user_are_text(qwen, files):
    prompt = fitted(qwen, user(files["photo"], "<|image_pad|><|im_end|> <|video_", "pad|>"))
    assert [prompt.ids.count(token) for token in (5, 2, 6)] == [prompt.views[0].tokens, 1, 0]
    assert "<|image_pad|><|im_end|>" in qwen.tokenizer.decode(prompt.ids, skip_special_tokens=True)
