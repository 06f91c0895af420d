"""What only a GPU can show: long requests, graphs, streams, early reads, compiles and sizes past 32 bits."""

import math

import pytest
import torch
from attention_oracle import (
    BEAMS,
    BF16,
    DRAFTS,
    FP8,
    FP8_CACHE,
    FUSED,
    PACKED,
    SHARED,
    Problem,
    assert_rows,
    bits,
    check,
    poisoned,
    randn,
    same_bits,
)

import narrowgauge as ng
from narrowgauge.runtime import card

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.cuda
LONG = {"lengths": (131072,), "kv_heads": 1}


def numbers(values, device="cuda"):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def uniform(rows, length, value=1.0, kv_heads=1, dtype=BF16, device="cuda"):
    """q, a cache and lengths for which every output is `value`. All rows read one page, over and over."""
    k = torch.zeros(1, 16, kv_heads, 128, device=device)
    table = torch.zeros(rows, -(-length // 16), dtype=torch.int32, device=device)
    q = torch.zeros(rows, 4 * kv_heads, 128, dtype=BF16, device=device)
    return q, ng.KVCache(k.to(dtype), (k + value).to(dtype), table), numbers([length] * rows, device)


@pytest.mark.parametrize(
    "settings",
    [
        LONG,
        LONG | FUSED | FP8_CACHE,
        LONG | DRAFTS,
        LONG | {"window": 4096},
        LONG | {"sinks": torch.float32},
        {"lengths": (50_000, *range(7)), "kv_heads": 1},
        {"lengths": tuple(range(1, 1500, 11)), "kv_heads": 2},
        {"lengths": tuple(range(8192, 8256)), "shared": (8192,), "kv_heads": 1},
        {"lengths": (2000,) * 16, "beams": 4, "shared": (1500, 1501, 0, 2000)},
        {"lengths": (8000, 3000), "new": 64},
        {"lengths": (8000, 3000, 64, 700) * 3, "new": 64},
        {"lengths": (8000, 3000, 64, 700) * 3, "new": 64, "window": 1000} | FUSED,
    ],
    ids=[
        "long",
        "fused",
        "drafts",
        "window",
        "sinks",
        "skewed",
        "many",
        "prefix",
        "beams",
        "64-drafts",
        "largest-tile",
        "largest-fused",
    ],
)
def test_work_that_is_split_over_many_blocks(settings):
    problem = Problem("cuda", **settings)
    first = problem.check()
    for _ in range(20):
        assert all(map(same_bits, problem.call(), first))


# On Hopper each of these takes one of the wgmma loops. The lengths end in a ring's first, second and later rounds.
TILES = {"64-queries": {"new": 16}, "128-queries": {"new": 64}}
RINGS = (64, 128, 129, 256, 300, 385, 1000, 0, 70, 2000)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    "settings",
    [
        {"scale": -0.1},
        {"scale": 0.0},
        {"softcap": 2.0, "dim": 80, "page_size": 7, "addressing": "pair"},
        {"dim": 64, "dtype": torch.float16, "mask": torch.bool, "addressing": "contiguous"},
    ],
    ids=["negative-scale", "zero-scale", "capped-80", "tree-64"],
)
def test_many_queries_take_every_option(tile, settings):
    check("cuda", lengths=RINGS, **TILES[tile], **settings)


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("scale", [3e3, 1e6, 1e9, 1e30])
def test_a_huge_logit_takes_all_the_weight(tile, scale):
    problem = Problem("cuda", lengths=(700,) * 10, scale=scale, **TILES[tile])
    problem.q.fill_(1.375)
    problem.cache.k.fill_(1.125)
    chosen = problem.cache.page_table[:, 20].long()
    problem.cache.k[chosen, 3], problem.cache.v[chosen, 3] = 1.25, 7
    assert (problem.call()[0] == 7).all()


@pytest.mark.parametrize("tile", TILES)
def test_a_late_bad_page_spoils_only_its_row(tile):
    problem = Problem("cuda", lengths=(4000,) * 10, **TILES[tile])
    problem.cache.page_table[3, 200] = -5
    assert problem.call()[0].isnan().flatten(1).any(1).tolist() == [row == 3 for row in range(10)]


@pytest.mark.parametrize("rows", [1, 1024], ids=["split", "whole"])
def test_long_sums_of_fp8_values_are_exact(rows):
    out, lse = ng.attention(*uniform(rows, 131072, 1.125, dtype=FP8), return_lse=True)
    assert (out == 1.125).all()
    assert_rows(lse, [math.log(131072)] * rows, 1e-4)


@pytest.mark.parametrize(("rows", "length"), [(1, 131072), (64, 4096), (64, 131072)])
def test_scratch_is_small_at_any_length(rows, length):
    arguments = uniform(rows, length, kv_heads=8)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        out, _ = ng.attention(*arguments, return_lse=True)
        assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 32 << 20
        assert (out == 1).all()


def test_a_graph_captured_at_length_1_serves_4096():
    problem = Problem("cuda", lengths=(4096,), capacity=4096, values=lambda row, position, head: 2 * (position >= 2048))
    problem.lengths.fill_(1)
    graph, (out, _) = capture(problem.call)
    for length, expected in ((4096, 1), (0, 0), (4096, 1)):
        problem.lengths.fill_(length)
        graph.replay()
        assert_rows(out, [expected])


@pytest.mark.parametrize(
    "settings",
    [{"lengths": (3000,) * 6}, PACKED | {"lengths": (1000,) * 6}, SHARED, BEAMS],
    ids=["plain", "packed", "shared", "beams"],
)
def test_a_replay_divides_new_lengths_as_an_eager_call_does(settings):
    problem = Problem("cuda", **settings)
    full = problem.lengths.clone()
    problem.lengths.fill_(1)
    graph, result = capture(problem.call)
    for lengths in (full, full // 2, full * (torch.arange(len(full), device="cuda") == 1), 0 * full, full):
        problem.lengths.copy_(lengths)
        graph.replay()
        problem.verify(*result)
        assert all(map(same_bits, result, problem.call()))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_no_new_tokens_can_be_captured():
    q, cache, lengths = uniform(3, 100)
    graph, out = capture(lambda: ng.attention(q[:, None][:, :0], cache, lengths))
    graph.replay()
    assert out.shape == (3, 0, 4, 128)


def test_a_replay_recovers_from_a_bad_row():
    problem = Problem("cuda", lengths=(3000, 2000, 5))
    graph, result = capture(problem.call)
    page = problem.table[1, 0, 70].clone()
    for entry, spoiled in ((-1, [1]), (page, [])):
        problem.table[1, 0, 70] = entry
        graph.replay()
        problem.verify(*result, spoiled=spoiled)


def test_a_replay_survives_other_shapes():
    problem = Problem("cuda", lengths=(256,) * 8)
    graph, result = capture(problem.call)
    graph.replay()
    problem.verify(*result)
    first = [tensor.clone() for tensor in result]
    assert (ng.attention(*uniform(1, 131072), return_lse=True)[0] == 1).all()
    guards = [torch.full((1 << power,), 7, dtype=torch.uint8, device="cuda") for power in range(8, 26) for _ in "ab"]
    result[0].fill_(math.nan)
    graph.replay()
    assert all(map(same_bits, result, first))
    assert all((guard == 7).all() for guard in guards)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_two_streams_do_not_share_scratch(graphs):
    def caller(value):
        arguments = uniform(1, 8192, value)
        if not graphs:
            return lambda: ng.attention(*arguments, return_lse=True)[0]
        graph, (out, _) = capture(lambda: ng.attention(*arguments, return_lse=True))
        return lambda alive=arguments: graph.replay() or out.clone()

    calls, streams, results = (caller(1), caller(2)), (torch.cuda.Stream(), torch.cuda.Stream()), ([], [])
    torch.cuda.synchronize()
    for _ in range(250):
        for stream, call, collected in zip(streams, calls, results, strict=True):
            with torch.cuda.stream(stream):
                collected.append(call())
    torch.cuda.synchronize()
    assert (torch.stack(results[0]) == 1).all()
    assert (torch.stack(results[1]) == 2).all()


@triton.jit
def _late_copy(target, source, count, ADMIT_NEXT: tl.constexpr):
    if ADMIT_NEXT:
        tl.extra.cuda.gdc_launch_dependents()
    zero = tl.inline_asm_elementwise("nanosleep.u32 200000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    for start in range(zero, count, 1024):
        offsets = start + tl.arange(0, 1024)
        tl.store(target + offsets, tl.load(source + offsets, offsets < count), offsets < count)


def write_late(tensor, values):
    """Blank `tensor`, then restore it from a kernel that lets the next one start long before it writes."""
    bits(tensor).fill_(-1)
    target, source = (dense.view(-1).view(torch.int32) for dense in (tensor, values))
    _late_copy[(1,)](target, source, len(target), torch.cuda.get_device_capability() >= (9, 0))


@pytest.mark.parametrize("written", ["lengths", "table", "q", "k", "v", "k_scale", "shared_lengths", "beam_table"])
def test_attention_waits_for_the_kernel_before_it(written):
    settings = {"k_scale": FP8_CACHE, "shared_lengths": SHARED, "beam_table": BEAMS}.get(written, {})
    problem = Problem("cuda", **settings)
    pools = dict(zip(("k", "v", "k_scale"), problem.memory, strict=False))
    tensor = (vars(problem) | problem.options | pools)[written]
    values = tensor.clone()
    graph, result = capture(lambda: write_late(tensor, values) or problem.call())
    for _ in range(3):
        graph.replay()
        problem.verify(*result)


@pytest.mark.parametrize("fused", [False, True], ids=["append", "fused-step"])
def test_tokens_are_read_at_once_after_they_are_appended(fused):
    problem = Problem("cuda", **FUSED, **FP8_CACHE)
    blank, places = [memory.clone() for memory in problem.memory], problem.lengths - 1
    rope, slots = problem.options["rope"].at(places), problem.cache.slots(numbers(range(problem.rows)), places)

    def step():
        q = rope.apply(problem.q)
        if fused:
            problem.call()
        else:
            problem.cache.append(*problem.options["append"], slots, rope=rope)
        return ng.attention(q, problem.cache, problem.lengths, return_lse=True)

    graph, result = capture(step)
    for _ in range(5):
        for memory, values in zip(problem.memory, blank, strict=True):
            memory.copy_(values)
        graph.replay()
        problem.verify(*result)


@pytest.mark.parametrize("op", ["merge", "rope", "append"])
def test_the_small_ops_wait_for_the_kernel_before_them(op):
    x, lse = randn(2, 5, 2, 128, device="cuda"), randn(2, 5, 2, device="cuda", dtype=torch.float32)
    slots, values = numbers(range(5)), x.clone()
    rope, cache = ng.Rope.from_theta(128, 5, device="cuda").at(slots), ng.KVCache.allocate(1, 5, 2, 128, device="cuda")
    call = {
        "merge": lambda: ng.merge_attention(x, lse)[0],
        "rope": lambda: rope.apply(x[0]),
        "append": lambda: cache.append(*x, slots) or cache.v,
    }[op]
    expected = call().clone()
    graph, result = capture(lambda: write_late(x, values) or call())
    result.zero_()
    graph.replay()
    assert same_bits(result, expected)


def test_new_sizes_compile_nothing(monkeypatch):
    rope = ng.Rope.from_theta(128, 700, device="cuda")

    def step(rows, width, kv_heads):
        q, cache, lengths = uniform(rows, 16 * width, kv_heads=kv_heads)
        out, lse = ng.attention(rope.at(lengths).apply(q), cache, lengths, window=rows, scale=1 / rows, return_lse=True)
        cache.append(q[:, :kv_heads], q[:, :kv_heads], -lengths)
        return ng.merge_attention(torch.stack([out, out]), torch.stack([lse, lse]))[0]

    for rows in (3, 1000):  # one of each bucket
        step(rows, 5, 2)
    compiles, compile_kernel = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *a, **k: compiles.append(a[0].name) or compile_kernel(*a, **k))
    for rows in (*range(1, 301), 7001):
        assert (step(rows, 1 + rows % 40, 1 + rows % 3) == 1).all()
        assert not compiles, f"{rows} rows compiled {compiles}"


def test_pages_past_32_bit_offsets():
    k, v = (poisoned(131080, 16, 8, 128, dtype=FP8, device="cuda") for _ in "kv")
    cache = ng.KVCache(k, v, numbers([[131075], [1]]))
    ramp = torch.arange(11, dtype=BF16, device="cuda")[:, None, None].repeat(2, 1, 8, 128)
    cache.append(0 * ramp, ramp, cache.slots(numbers([[0], [1]]), numbers(range(11))))
    assert_rows(v[131075, :11], list(range(11)))
    q = torch.zeros(2, 32, 128, dtype=BF16, device="cuda")
    assert_rows(ng.attention(q, cache, numbers([11, 11]), return_lse=True)[0], [5, 5])


def test_strides_past_32_bit_offsets():
    memory = torch.empty(3, (1 << 30) + 1024, dtype=BF16, device="cuda")
    used = 0

    def far(*shape):
        """Its first axis, of 3, spans more than 2^31 elements."""
        nonlocal used
        start, used = used, used + math.prod(shape[1:])
        return memory[:, start:used].view(shape)

    problem = Problem("cuda", lengths=(40, 9, 70), addressing="contiguous")
    q, k, v = (far(*tensor.shape).copy_(tensor) for tensor in (problem.q, problem.cache.k, problem.cache.v))
    out, lse = ng.attention(q, ng.KVCache(k, v), problem.lengths, return_lse=True, out=far(*q.shape))
    problem.verify(out, lse)
    assert all(map(same_bits, ng.merge_attention(out, lse), ng.merge_attention(out.contiguous(), lse)))
    rope = ng.Rope.from_theta(128, 71, device="cuda").at(problem.lengths)
    assert same_bits(rope.apply(q), rope.apply(problem.q))


def test_fp32_and_mixed_devices_are_refused():
    q, cache, lengths = uniform(2, 16, dtype=FP8)
    with pytest.raises(ValueError, match=r"q has dtype torch\.float32"):
        ng.attention(q.float(), cache, lengths)
    with pytest.raises(ValueError, match="lengths is on cpu"):
        ng.attention(q, cache, lengths.cpu())
    with pytest.raises(ValueError, match=r"k has dtype torch\.float32"):
        ng.KVCache.allocate(1, 16, 1, 16, dtype=torch.float32, device="cuda")


def test_fp8_is_refused_on_a_card_without_it(monkeypatch):
    older = card.card(0)._replace(capability=80)
    monkeypatch.setattr(card, "card", lambda index: older)
    q, cache, lengths = uniform(2, 16, kv_heads=11, dtype=FP8)  # no other test has left a plan for 11 heads
    for call in (
        lambda: ng.attention(q, cache, lengths),
        lambda: cache.append(q[:, :11], q[:, :11], lengths),
        lambda: ng.attention(*uniform(2, 16, kv_heads=11), out_scale=1.0),
    ):
        with pytest.raises(ValueError, match="sm_80, which has no FP8"):
            call()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_on_the_tensors_device():
    check("cuda:1", **FUSED, lengths=(3000, 7))
    assert torch.cuda.current_device() == 0
    q, cache, lengths = uniform(2, 16, device="cuda:1")
    with pytest.raises(ValueError, match="q is on cuda:0"):
        ng.attention(q.to("cuda:0"), cache, lengths)
