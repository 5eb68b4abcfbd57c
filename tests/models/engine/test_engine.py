"""One request in the engine: its caches, its limits, and running short of memory."""

import contextlib
import io
import sys
import types

import pytest
import torch
from PIL import Image

from models.conversation import Delta, Progress
from models.engine import memory
from models.errors import UserError
from models.media.loader import MediaLoader
from models.results import Reply
from models.settings import Settings
from models.utils.slots import Slots
from tests.support import clips, stock
from tests.support.harness import running, said, user
from tests.support.program import until

STORY = "The quick brown fox jumps over the lazy dog, 1 2 3. "


@pytest.fixture
def qwen(checkpoint, rig):
    machine = rig("4x24GiB").attach()
    with running(checkpoint("qwen2")) as model:
        yield model
    assert (machine.races, machine.early_frees) == (0, 0)


@pytest.fixture
def on_cpu(checkpoint):
    with running(checkpoint("qwen2"), gpus="cpu", max_batch=8) as model:
        yield model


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


def test_keys_come_from_content_not_names(on_cpu, tmp_path):
    first = on_cpu.ask(user(clips.photo(tmp_path / "a.png", seed=1), "What is this?"))
    same_name = on_cpu.ask(user(clips.photo(tmp_path / "a.png", seed=2), "What is this?"))
    same_content = on_cpu.ask(user(clips.photo(tmp_path / "b.png", seed=1), "What is this?"))
    assert same_name.ids != first.ids and same_name.cached_tokens < 8
    assert (same_content.ids, same_content.cached_tokens) == (first.ids, first.prompt_tokens - 1)


def test_a_long_video_does_not_hold_up_a_short_question(qwen, files):
    video = qwen.submit(user(files["long"], "Describe the video."), tokens=2)
    until(lambda: encoded(qwen))
    short = qwen.submit(user("Hello?"), tokens=8)
    qwen.result(video)
    assert [number for number, event in qwen.log if isinstance(event, Reply)] == [short, video]


@pytest.mark.slow
def test_a_video_fills_small_unequal_cards_from_end_to_end(checkpoint, files, rig):
    machine = rig("4x24GiB", free="20MiB,9MiB,7MiB,14MiB").attach()
    with running(checkpoint("qwen2-28"), quantize="none") as model:
        reply = model.ask(user(files["long"], "Describe the video."), tokens=2)
    context, [video] = model.plan.shape.context, reply.media
    assert context < 32768 and 0.65 * context < reply.prompt_tokens < 0.9 * context
    assert (video.timestamps[0], video.timestamps[-1], machine.out_of_memory) == (0, 239.5, 0)
    assert f"Sampled {len(video.timestamps)} frames of '8点20-8点24.mp4'" in reply.notes[0]


@pytest.mark.parametrize("size", [(1, 1), (5000, 3), (2, 9000)])
def test_pictures_of_extreme_shapes_are_answered(on_cpu, size, tmp_path):
    reply = on_cpu.ask(user(clips.photo(tmp_path / "odd.png", size=size), "?"), tokens=2)
    assert reply.completion_tokens == 2 and reply.media[0].tokens <= on_cpu.plan.shape.picture


def test_stopping_takes_at_most_one_more_token(qwen):
    emit = qwen.engine.emit

    def stop_at_the_first_text(number, event):
        if isinstance(event, Delta) and not stopped:
            stopped.append(qwen.engine.sequences[number].num_output_tokens)
            qwen.engine.cancel(number)
        emit(number, event)

    stopped, qwen.engine.emit = [], stop_at_the_first_text
    reply = qwen.ask(user("Go on."), tokens=1000)
    assert reply.finish_reason == "cancelled" and reply.completion_tokens <= stopped[0] + 1
    assert not qwen.engine.prefix_cache.busy


@pytest.mark.parametrize(
    ("error", "is_fault"),
    [
        (UserError("'{name}' cannot be used: it is empty.", name="CUDA error.jpg"), False),
        (UserError("CUDA error: so a chat template may say."), False),
        (RuntimeError("Cannot read 'CUDA error: CUBLAS_STATUS_.jpg'"), False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), True),
    ],
)
def test_only_the_cards_own_errors_are_faults(error, is_fault):
    assert memory.is_fault(error) == is_fault


def test_a_damaged_file_named_like_a_fault_costs_only_its_request(on_cpu, files, tmp_path):
    whole = io.BytesIO()
    Image.open(files["huge"][0]).save(whole, "JPEG")
    (tmp_path / "CUDA error.jpg").write_bytes(whole.getvalue()[:5000])  # it opens, and fails only when it is decoded
    assert "'CUDA error.jpg' cannot be used" in on_cpu.refusal(user(tmp_path / "CUDA error.jpg", "?"))
    assert on_cpu.ask(user("Hi"), tokens=2).completion_tokens == 2


def test_many_videos_at_once_take_few_decoders_and_wait_in_the_queue(on_cpu, tmp_path, monkeypatch):
    loader, at_work, most = MediaLoader(Settings()), set(), []
    on_cpu.engine.loader, call = loader, loader._call
    loader._quick, loader._streaming = Slots(1), Slots(1)

    def counted(*arguments):
        at_work.add(mine := object())
        most.append(len(at_work))
        try:
            yield from call(*arguments)
        finally:
            at_work.discard(mine)

    monkeypatch.setattr(loader, "_call", counted)
    videos = [clips.clip(tmp_path / f"{n}.mp4", 1 + n / 10) for n in range(12)]
    with contextlib.closing(loader):
        replies = [on_cpu.result(number) for number in [on_cpu.submit(user(video, "?"), tokens=1) for video in videos]]
    assert max(most) <= 2 and all(reply.media for reply in replies)
    assert max(event.done for _, event in on_cpu.log if isinstance(event, Progress) and event.stage == "queue") > 5


def test_nan_logits_stop_the_answer_with_the_likely_cause(checkpoint, rig):
    machine = rig("2x24GiB").attach()
    with running(checkpoint("qwen2"), dtype="float16") as model:
        norm = model.runner.model.model.language_model.norm.weight.data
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
    assert machine.out_of_memory == 1 and reply.media[0].timestamps[-1] == 239.5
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
