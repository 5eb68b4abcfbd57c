"""The simulator's own checks: the other tests mean something only if it catches what it claims to."""

import os
import subprocess
import sys
import threading

import pytest
import torch
import triton
import triton.language as tl

MIB = 2**20


@pytest.fixture(autouse=True)
def cards(rig):
    global machine
    cards = rig("3x16MiB", free="2x16MiB,4MiB")
    machine = cards.attach()
    return cards


def test_two_cards_do_not_mix():
    a, b = torch.ones(3, device="cuda:0"), torch.ones(3).to(1)
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        a + b
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        a + torch.ones(3)
    assert (a + b.to(a.device) * torch.tensor(2.0)).tolist() == [3, 3, 3]


def test_rules_hold_in_other_threads():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="cuda:1").device))
    thread.start()
    thread.join()
    assert seen == [torch.device("cuda:1")]


def test_memory_is_finite_and_comes_back():
    assert torch.cuda.mem_get_info(2) == (4 * MIB, 16 * MIB)
    held = torch.zeros(3 * MIB, dtype=torch.uint8, device="cuda:2")
    with pytest.raises(torch.OutOfMemoryError):
        held.clone()
    del held
    assert torch.zeros(4 * MIB, dtype=torch.uint8, device="cuda:2").is_cuda


def test_reading_before_another_stream_is_done_is_refused():
    side = torch.cuda.Stream(0)
    with torch.cuda.stream(side):
        made = torch.ones(4, device="cuda:0")
    with pytest.raises(RuntimeError, match="stream race"):
        made * 2
    torch.cuda.current_stream(0).wait_stream(side)
    assert (made * 2).sum().item() == 8


@pytest.mark.parametrize("recorded", [False, True])
def test_freeing_what_another_stream_reads_is_counted(recorded):
    before, side = machine.early_frees, torch.cuda.Stream(0)
    made = torch.ones(4, device="cuda:0")
    side.wait_stream(torch.cuda.current_stream(0))
    with torch.cuda.stream(side):
        kept = made * 2
    if recorded:
        made.record_stream(side)
    del made
    assert machine.early_frees - before == (0 if recorded else 1)
    assert kept.is_cuda


@pytest.mark.parametrize(("read_back", "low", "high"), [(False, 1.5, 2.01), (True, 0.9, 1.1)])
def test_cards_overlap_unless_the_host_waits(read_back, low, high):
    squares = [torch.ones(500, 500).to(card) for card in (0, 1)]
    for card in range(3):
        torch.cuda.synchronize(card)
    start, work = machine.host.time, sum(card.work_seconds for card in machine.cards)
    for square in squares * 30:
        product = square @ square
        if read_back:
            product[0, 0].item()
    work = sum(card.work_seconds for card in machine.cards) - work
    assert low < work / (machine.report()["elapsed_seconds"] - start) < high


def test_broken_peer_copies_deliver_zeros(cards):
    cards.change(broken_peer=True)
    ones = torch.ones(3, device="cuda:0")
    assert ones.to("cuda:1").tolist() == [0, 0, 0]
    assert ones.cpu().to("cuda:1").tolist() == [1, 1, 1]


def test_staging_through_the_host_must_wait_at_both_ends():
    staged = torch.ones(4, device="cuda:0").to("cpu", non_blocking=True)
    assert staged.is_pinned()
    for too_soon in (staged.tolist, staged.numpy, lambda: staged.to(1, non_blocking=True)):
        with pytest.raises(RuntimeError, match="stream race"):
            too_soon()
    torch.cuda.current_stream(1).wait_stream(torch.cuda.current_stream(0))
    arrived = staged.to(1, non_blocking=True)
    with pytest.raises(RuntimeError, match="stream race"):
        staged.copy_(torch.zeros(4, device="cuda:0"), non_blocking=True)
    assert arrived.tolist() == [1, 1, 1, 1]
    staged.zero_()


def test_the_other_half_of_a_pinned_buffer_is_free():
    ring = torch.zeros(2, 4, pin_memory=True)
    ring[0].to(0, non_blocking=True)
    ring[1].fill_(1)
    with pytest.raises(RuntimeError, match="stream race"):
        ring[0].fill_(1)


def test_empty_memory_may_still_be_in_use_on_its_stream():
    side = torch.cuda.Stream(0)
    torch.ones(4, device="cuda:0")
    recycled = torch.empty(4, device="cuda:0")
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="stream race"):
        recycled.fill_(2)


def test_freed_memory_is_kept_until_empty_cache():
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info(1)[0]
    torch.zeros(MIB, dtype=torch.uint8, device="cuda:1")
    assert torch.cuda.mem_get_info(1)[0] == before - MIB
    torch.cuda.synchronize(1)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(1)[0] == before


@pytest.mark.parametrize("waits", [False, True])
def test_emptying_the_cache_under_another_cards_work_is_counted(waits):
    torch.ones(MIB, dtype=torch.uint8, device="cuda:1")
    if waits:
        torch.cuda.synchronize(1)
    torch.cuda.empty_cache()
    assert machine.early_unmaps == (0 if waits else 1)
    machine.early_unmaps = 0


@pytest.mark.parametrize(("scale", "kernels", "waits"), [("1x", 1024, False), ("1x", 1025, True), ("2x", 1025, False)])
def test_the_host_waits_for_a_full_launch_queue(scale, kernels, waits, monkeypatch):
    monkeypatch.setenv("CUDA_SCALE_LAUNCH_QUEUES", scale)
    ones = torch.ones(4, device="cuda:0")
    while len(machine.cards[0].finish_times) < min(kernels, machine.launch_queue):
        ones.neg_()
    if kernels > machine.launch_queue:
        ones.neg_()
    assert (machine.host.time > 0) == waits


def test_generators_and_events_belong_to_a_device():
    odds, event = torch.ones(4, device="cuda:1"), torch.cuda.current_stream(0).record_event()
    assert torch.multinomial(odds, 1, generator=torch.Generator("cuda:1").manual_seed(0)).is_cuda
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.multinomial(odds, 1, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="recording stream's device"):
        event.record(torch.cuda.current_stream(1))
    with pytest.raises(RuntimeError, match="enable_timing"):
        event.elapsed_time(event)


def test_waits_inside_an_operation_are_counted():
    import bitsandbytes.functional as bnb

    ones = torch.ones(2, 2, dtype=torch.float16, device="cuda:0")
    counts = ones[0].long()
    before = machine.host_syncs
    bnb.int8_vectorwise_quant(ones, threshold=0.0), ones.repeat_interleave(2), ones[counts]
    assert machine.host_syncs == before
    bnb.int8_vectorwise_quant(ones, threshold=6.0), ones[0].repeat_interleave(counts)
    torch.where(ones > 0), ones[torch.tensor([0])]
    assert machine.host_syncs == before + 4


def test_a_slice_takes_values_from_any_device():
    here, host = torch.zeros(4, device="cuda:1"), torch.zeros(4)
    here[:2] = torch.ones(2, device="cuda:0")
    host[:] = here
    assert host.tolist() == [1, 1, 0, 0]
    with pytest.raises(RuntimeError, match="cuda:1 and cpu"):
        here[torch.tensor([0, 1])] = torch.ones(2)


def test_a_causal_bias_is_a_mask():
    from torch.nn.attention.bias import causal_lower_right

    attend, query, keys = torch.nn.functional.scaled_dot_product_attention, *torch.randn(1, 1, 6, 8).split([2, 4], 2)
    expected = attend(query, keys, keys, attn_mask=torch.ones(2, 4, dtype=torch.bool).tril(2))
    got = attend(query.to(0), keys.to(0), keys.to(0), attn_mask=causal_lower_right(2, 4))
    assert torch.allclose(got.cpu(), expected)


def test_other_spellings_of_the_api():
    side, usual = torch.cuda.Stream(1), torch.cuda.current_stream(1)
    with side:
        assert (torch.accelerator.current_stream(), torch.accelerator.current_device_index()) == (side, 1)
    with torch.cuda.device(0):
        torch.cuda.set_stream(side)
        assert torch.cuda.current_stream() == side
        torch.cuda.set_stream(usual)
    held = torch.ones(4, device="cuda:1")
    used = torch.cuda.memory_stats(held.device)["allocated_bytes.all.current"]
    assert used == torch.accelerator.memory_allocated(1) == torch.cuda.memory.memory_allocated(1) > 0


@pytest.mark.slow
def test_is_available_opens_the_driver(cards):
    code = """
import os, torch
os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-00000000-0000-0000-0000-000000000002"
assert torch.cuda.is_available()
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
assert torch.cuda.device_count() == 1
if os.fork() == 0:
    torch.ones(1, device="cuda")
os.wait()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | cards.env)
    assert "forked subprocess" in result.stderr


@pytest.mark.parametrize("cause", ["illegal memory access", "device-side assert"])
def test_a_fault_stays(cards, cause):
    ones = torch.ones(3, device="cuda:0")
    if cause == "illegal memory access":
        cards.change(faults=1)
    else:
        with pytest.raises(RuntimeError):
            torch.multinomial(ones * torch.nan, 1)
    for call in (lambda: ones * 2, torch.cuda.synchronize, torch.cuda.mem_get_info):
        with pytest.raises(torch.AcceleratorError, match=cause):
            call()


def captured(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.Stream(0)):
        return graph, work()


def test_a_capture_runs_nothing_and_a_replay_is_one_launch_on_new_data():
    given, total = torch.ones(3, device="cuda:0"), torch.zeros(3, device="cuda:0")
    factor = torch.tensor(2.0)
    graph, (largest, _) = captured(lambda: total.add_(given * factor).max(0))
    assert total.tolist() == [0, 0, 0]
    given.fill_(5)
    factor.fill_(100)  # the host's value at the capture is the one that counts
    before = machine.launches
    graph.replay()
    assert (machine.launches - before, machine.graph_kernels, largest.item()) == (1, 3, 10)


@pytest.mark.parametrize(
    "work",
    [
        lambda here, there: here.sum().item(),
        lambda here, there: here[here > 0],
        lambda here, there: here + torch.ones(3).to(0),
        lambda here, there: here.copy_(there),
        lambda here, there: there * 2,
    ],
)
def test_a_capture_allows_no_wait_no_copy_and_no_other_card(work):
    here, there = torch.ones(3, device="cuda:0"), torch.ones(3, device="cuda:1")
    with pytest.raises(torch.AcceleratorError, match="previous error during capture"):
        captured(lambda: work(here, there))


def test_replaying_on_freed_memory_is_a_fault():
    held = [torch.ones(3, device="cuda:0")]
    graph, _ = captured(lambda: held[0] + 1)
    held.clear()
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        graph.replay()


@pytest.mark.parametrize(("shared", "held"), [(True, 1), (False, 2)])
def test_graphs_keep_their_memory_and_share_it_in_a_pool(shared, held):
    pool = torch.cuda.graph_pool_handle() if shared else None
    graphs = [captured(lambda: torch.ones(MIB // 4, device="cuda:0").shape, pool) for _ in range(2)]
    assert torch.cuda.memory_allocated(0) == held * MIB
    graphs.clear()
    assert torch.cuda.memory_allocated(0) == 0


@triton.jit
def double_a_row(source, target, row, WIDTH: tl.constexpr):
    places = tl.arange(0, WIDTH)
    tl.store(target + places, 2 * tl.load(source + tl.load(row) * WIDTH + places))


def test_a_triton_kernel_is_one_launch_on_the_current_card_and_counts_the_bytes_that_it_touches(rig):
    machine = rig("2x16MiB", triton=True).attach()
    source = torch.randn(8, 64).to("cuda:0", torch.bfloat16)
    target, row = torch.zeros_like(source[0]), torch.tensor([3]).to(0)
    launches, moved = machine.launches, machine.bytes_moved
    double_a_row[(1,)](source, target, row, 64)
    assert (machine.launches - launches, machine.bytes_moved - moved) == (1, 2 * 128 + 32)
    assert torch.equal(target, 2 * source[3])
    with torch.cuda.device(1), pytest.raises(ValueError, match="cannot reach a tensor on cuda:0"):
        double_a_row[(1,)](source, target, row, 64)


def test_a_graph_holds_a_triton_kernel_and_counts_the_bytes_of_both_kinds(rig):
    machine = rig("16MiB", triton=True).attach()
    source, target, row = torch.randn(8, 64).to(0), torch.zeros(64, device="cuda:0"), torch.tensor([3]).to(0)
    graph, _ = captured(lambda: double_a_row[(1,)](source + 1, target, row, 64))
    assert not target.any()
    row.fill_(5)
    moved = machine.bytes_moved
    graph.replay()
    assert machine.bytes_moved - moved == 2 * source.nbytes + 2 * target.nbytes + 32
    assert torch.equal(target, 2 * (source[5] + 1))
