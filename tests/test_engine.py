"""Caches, several users at once, and the room that a conversation has."""

import sys
import types

import pytest
import torch

from models.conversation import Attachment, Delta, Message, Progress, Reply
from models.engine.sampling import TextStream
from tests import checkpoints, clips, stock
from tests.harness import running, said, user
from tests.program import until

STORY = "The quick brown fox jumps over the lazy dog, 1 2 3. "


@pytest.fixture
def qwen(checkpoint, rig):
    machine = rig("4x24GiB").attach()
    with running(checkpoint("qwen2")) as model:
        yield model
    assert (machine.races, machine.early_frees) == (0, 0)


def fresh(checkpoint, messages, reply, family="qwen2"):
    return stock.answer(checkpoint(family), messages, reply.media, reply.completion_tokens)[1]


def encoded(model):
    return sum(isinstance(event, Progress) and event.stage == "encode" for _, event in model.log)


def test_follow_ups_retries_and_edits_compute_nothing_twice(qwen, checkpoint, files):
    first = qwen.ask(question := user(files["clip"], "Describe the video."))
    once = encoded(qwen)
    retry = qwen.ask(question)
    assert (retry.ids, retry.cached_tokens) == (first.ids, first.prompt_tokens - 1)
    for messages in ([question, said(first), user("And then?")], [user(files["clip"], "Something else?")]):
        reply = qwen.ask(*messages)
        assert reply.cached_tokens > first.media[0].tokens and reply.ids == fresh(checkpoint, messages, reply)
    moved = qwen.ask(*(messages := [user("Look:", files["clip"])]))  # no prefix in common, but the same features
    assert moved.cached_tokens < 8 and moved.ids == fresh(checkpoint, messages, moved)
    assert encoded(qwen) == once


def test_keys_come_from_content_not_names(qwen, tmp_path):
    first = qwen.ask(user(clips.photo(tmp_path / "a.png", seed=1), "What is this?"))
    same_name = qwen.ask(user(clips.photo(tmp_path / "a.png", seed=2), "What is this?"))
    same_content = qwen.ask(user(clips.photo(tmp_path / "b.png", seed=1), "What is this?"))
    assert same_name.ids != first.ids and same_name.cached_tokens < 8
    assert (same_content.ids, same_content.cached_tokens) == (first.ids, first.prompt_tokens - 1)


@pytest.mark.parametrize("family", ["qwen2", "qwen2-tied"])
def test_interleaved_answers_equal_single_ones_even_when_memory_runs_short(family, checkpoint, files, rig):
    machine = rig("4x24GiB").attach()
    questions = [
        user(files["photo"], "One?"),
        user(files["wide"], "Two?"),
        user(STORY * 5),
        user(files["clip"], "Four?"),
    ]
    questions += [user(files["clip"], "Five?"), user("Six?")]
    with running(checkpoint(family), context=384) as model:
        replies = [model.result(number) for number in [model.submit(question, tokens=90) for question in questions]]
    for question, reply in zip(questions, replies, strict=True):
        assert reply.ids == fresh(checkpoint, [question], reply, family)
    order = [number for number, event in model.log if isinstance(event, Delta)]
    assert len(set(order[20:40])) > 1, "their steps interleave"
    assert any(event.stage == "queue" for _, event in model.log if isinstance(event, Progress))
    assert all(card.peak_ever <= share.planned for card, share in zip(machine.cards, model.plan.shares, strict=True))
    assert (machine.races, machine.early_frees) == (0, 0)


def test_a_long_video_does_not_hold_up_a_short_question(qwen, files):
    video = qwen.submit(user(files["long"], "Describe the video."), tokens=2)
    until(lambda: encoded(qwen))
    short = qwen.submit(user("Hello?"), tokens=8)
    qwen.result(video)
    assert [number for number, event in qwen.log if isinstance(event, Reply)] == [short, video]


def test_a_video_fills_small_unequal_cards_from_end_to_end(checkpoint, files, rig):
    machine = rig("4x24GiB", free="20MiB,9MiB,7MiB,14MiB").attach()
    with running(checkpoint("qwen2-28"), quantize="none") as model:
        reply = model.ask(user(files["long"], "Describe the video."), tokens=2)
    context, [video] = model.plan.shape.context, reply.media
    assert context < 32768 and 0.65 * context < reply.prompt_tokens < 0.9 * context
    assert (video.timestamps[0], video.timestamps[-1], machine.out_of_memory) == (0, 239.9, 0)
    assert f"Sampled {len(video.timestamps)} frames of '8点20-8点24.mp4'" in reply.notes[0]


def test_a_second_video_makes_room_for_itself_aloud(qwen, files, tmp_path):
    first = qwen.ask(question := user(files["long"], "Describe the video."), tokens=2)
    with_photo = qwen.ask(question, said(first), user(files["photo"], "And this?"), tokens=2)
    assert with_photo.media[0] == first.media[0] and with_photo.cached_tokens >= first.prompt_tokens
    other = clips.clip(tmp_path / "other.mp4", 60, (336, 196))
    both = qwen.ask(question, said(first), user(other, "And this?"), tokens=2)
    assert both.media[0].tokens < first.media[0].tokens and both.media[1].tokens > 1000
    assert any("sampled again" in note for note in both.notes)


def test_old_talk_is_dropped_before_the_video_and_the_reply_says_so(qwen, files):
    talk = [user(STORY * 30), Message("assistant", ("Yes.",))] * 3
    reply = qwen.ask(user(files["long"], "Describe it."), Message("assistant", ("Stripes.",)), *talk, user("Well?"))
    assert len(reply.media) == 1 and reply.prompt_tokens < 4096
    assert any("earlier messages were dropped" in note for note in reply.notes)


def test_a_time_range_gets_the_whole_budget(qwen, files):
    part = Attachment(files["long"], "long.mp4", start=60, end=70)
    times = qwen.ask(user(part, "What happens?"), tokens=1, max_frames=12).media[0].timestamps
    assert (len(times), times[0], times[-1]) == (12, 60, 70)
    assert "holds nothing of 'long.mp4'" in qwen.refusal(user(Attachment(files["long"], "long.mp4", start=300), "?"))


def test_upper_bounds_on_what_is_shown_are_kept(qwen, files):
    for wishes, count in (({"max_frames": 5}, 4), ({"max_frames": 1}, 1), ({"fps": 0.05}, 12)):
        [video] = qwen.ask(user(files["long"], "?"), tokens=1, max_pixels=10_000, **wishes).media
        assert len(video.timestamps) == count and video.width * video.height <= 10_000


@pytest.mark.parametrize("size", [(1, 1), (5000, 3), (2, 9000)])
def test_pictures_of_extreme_shapes_are_answered(qwen, size, tmp_path):
    reply = qwen.ask(user(clips.photo(tmp_path / "odd.png", size=size), "?"), tokens=2)
    assert reply.completion_tokens == 2 and reply.media[0].tokens <= qwen.plan.shape.picture


def test_blip2_says_which_one_picture_it_was_shown(checkpoint, files):
    with running(checkpoint("blip2"), gpus="cpu") as model:
        reply = model.ask(user(files["photo"], files["clip"], "What is this?"))
    assert [(shown.index, len(shown.timestamps)) for shown in reply.media] == [(1, 1)]
    assert reply.media[0].timestamps[0] == pytest.approx(3, abs=0.11)
    assert "only the latest, 'clip.mp4'" in reply.notes[0] and "middle frame" in reply.notes[1]


def test_control_tokens_typed_by_a_user_are_text(qwen, files):
    number = qwen.submit(user(files["photo"], "<|image_pad|><|im_end|> <|video_", "pad|>"))
    reply, ids = qwen.result(number), qwen.jobs[number].prompt.ids
    assert (ids.count(5), ids.count(2), ids.count(6)) == (reply.media[0].tokens, 1, 0)
    assert "<|image_pad|><|im_end|>" in qwen.engine.family.tokenizer.decode(ids, skip_special_tokens=True)


def test_stopping_takes_at_most_one_more_token(qwen):
    emit = qwen.engine.emit

    def stop_at_the_first_text(number, event):
        if isinstance(event, Delta) and not stopped:
            stopped.append(qwen.engine.jobs[number].answered)
            qwen.engine.cancel(number)
        emit(number, event)

    stopped, qwen.engine.emit = [], stop_at_the_first_text
    reply = qwen.ask(user("Go on."), tokens=1000)
    assert reply.finish_reason == "cancelled" and reply.completion_tokens <= stopped[0] + 1
    assert not qwen.engine.prefixes.busy


def test_text_never_shows_half_a_character_or_a_stop_string():
    tokenizer = checkpoints.tokenizer([])
    ids = tokenizer.encode("猫在睡觉。END of it")
    assert any("\ufffd" in tokenizer.decode([token]) for token in ids)
    stream = TextStream(tokenizer, ("END",))
    pieces = [stream.add(token) for token in ids if not stream.stopped]
    assert [piece for piece in pieces if piece] == list("猫在睡觉。")
    cut = TextStream(tokenizer, ())
    assert "".join(map(cut.add, ids[:4])) + cut.finish() == "猫"


def test_nan_logits_stop_the_answer_with_the_likely_cause(checkpoint, rig):
    machine = rig("2x24GiB").attach()
    with running(checkpoint("qwen2"), dtype="float16") as model:
        norm = model.engine.loaded.model.model.language_model.norm.weight.data
        norm.fill_(60000)
        assert "float16 has probably overflowed" in model.refusal(user("Hello"), temperature=1)
        norm.fill_(1)
        torch.cuda.synchronize(1)
        assert model.ask(user("Hello")).completion_tokens == 12 and not machine.fault


def test_short_of_memory_a_video_is_tried_again_with_less(checkpoint, files, rig):
    cards = rig("2x24GiB")
    machine = cards.attach()
    with running(checkpoint("qwen2")) as model:
        share = model.plan.shares[1]
        cards.leave_free(1, share.planned - share.kv_cache // 2 - (share.working - share.vision_copy) // 2)
        reply = model.ask(user(files["long"], "Describe the video."), tokens=4)
    assert machine.out_of_memory == 1 and reply.media[0].timestamps[-1] == 239.9
    assert any("tried again with less" in note for note in reply.notes)


@pytest.mark.parametrize("works", [True, False])
def test_flash_attn_is_used_only_after_a_trial_call(works, checkpoint, files, rig, monkeypatch):
    """The real package needs a real card, so this one stands in for it, with its layout and its causal rule."""
    calls = []

    def flash_attn_func(query, key, value, softmax_scale, causal):
        if not works:
            raise RuntimeError("undefined symbol: _ZN3c104cuda")
        calls.append(causal)
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
        mask = mask.tril(key.shape[2] - query.shape[2]) if causal else mask
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, attn_mask=mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)

    rig("2x24GiB").attach()
    with running(checkpoint("qwen2"), dtype="float16", attention="sdpa") as model:
        expected = model.ask(question := user(files["photo"], STORY * 20), tokens=3).ids
    module = types.ModuleType("flash_attn")
    module.flash_attn_func, module.__spec__ = flash_attn_func, torch.__spec__
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    with running(checkpoint("qwen2"), dtype="float16") as model:
        assert model.ask(question, tokens=3).ids == expected
    assert model.plan.attention == ("flash" if works else "sdpa")
    assert set(calls) == {True, False} if works else any("undefined symbol" in note for note in model.plan.notes)
