"""MLA: one KV head, whose values are the first channels of its keys."""

import copy
import pickle

import pytest
import torch
from attention_oracle import (
    BEAMS,
    BF16,
    FP8,
    FP8_CACHE,
    FP16,
    FUSED,
    INT8_CACHE,
    MLA,
    PACKED,
    SHARED,
    Problem,
    assert_rows,
    check,
    ramp,
    randn,
    same_bits,
)

import narrowgauge as ng

# On Hopper the first takes mma.sync and the second wgmma.
HEADS = pytest.mark.parametrize("group", [16, 128])
FIXED_FP8 = {"cache_dtype": FP8, "scales": "tensor"}


def spaced_channels(empty, pages, page_size, heads, dim):
    pool = empty(pages, page_size, heads, 2 * dim + 1)[..., 1::2]
    return pool, pool


@pytest.mark.parametrize("group", [1, 8, 16, 20, 32, 40, 64, 128])
def test_any_number_of_heads(device, group):
    check(device, **MLA, group=group)


OPTIONS = {
    "fp8": FIXED_FP8,
    "fused": FUSED,
    "fused-fp8": FUSED | FP8_CACHE,
    "fp16-int8-gptj": INT8_CACHE | FUSED | {"dtype": FP16, "rope": "gptj", "pairs": 24, "positions": True},
    "fp16-tree-csr": {"dtype": FP16, "new": 3, "mask": torch.bool, "addressing": "csr", "page_size": 1},
    "packed": PACKED | {"outside": (2, 1), "append": True, "addressing": "contiguous"},
    "window-sinks-cap": {"new": 2, "window": 100, "sinks": torch.float32, "softcap": 2.0, "page_size": 7},
    "prefix-fp8-out": SHARED | {"out_scale": 0.01},
    "beams": BEAMS | {"shared": (100, 32)},
    "256+32": FUSED | {"dim": 288, "value_dim": 256},
    "400+48-fp8": FUSED | FIXED_FP8 | {"dim": 448, "value_dim": 400},
}


@HEADS
@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(device, group, name):
    check(device, **MLA | OPTIONS[name], group=group)


@pytest.mark.parametrize(
    "settings",
    [{"dim": 48, "value_dim": 32, "group": 4} | FP8_CACHE, {"layout": spaced_channels, "group": 32}],
    ids=["tiny", "unaligned"],
)
def test_odd_caches(device, settings):
    check(device, **MLA | FUSED | settings)


@HEADS
def test_equal_weights_give_the_mean(device, group):
    out, _ = check(device, **MLA, group=group, lengths=(1, 65, 129, 255), values=ramp)
    assert_rows(out, [0, 32, 64, 127])


@HEADS
@pytest.mark.parametrize("size", [2.0**-60, 2.0**60])
def test_values_past_the_range_of_fp16(device, group, size):
    check(device, **MLA, group=group, lengths=(900, 3), v_size=size, scale=0.04 / size)


@HEADS
def test_bad_rows_spoil_only_themselves(device, group):
    problem = Problem(device, **MLA, group=group, lengths=(1500, 300, 1500, 40, 1500))
    problem.cache.page_table[0, 20], problem.lengths[1] = -5, 1 << 20
    problem.cache.k[problem.cache.page_table[4, 11], 5, 0, 550] = torch.nan
    problem.check(spoiled=(0, 1, 4))


@pytest.mark.cuda
@HEADS
@pytest.mark.parametrize(
    "settings",
    [
        {"lengths": (131072,)},
        {"lengths": (20_000,)} | FUSED | FP8_CACHE,
        {"lengths": (30_000, 3000, 700, *range(5))},
        {"lengths": (640,) * 64} | FIXED_FP8,
        {"lengths": tuple(range(1, 900, 7))},
    ],
    ids=["long", "fused", "skewed", "even", "many"],
)
def test_work_that_is_split_over_many_blocks(group, settings):
    problem = Problem("cuda", **MLA, group=group, **settings)
    first = problem.check()
    for _ in range(20):
        assert all(map(same_bits, problem.call(), first))


@pytest.mark.cuda
@HEADS
def test_a_graph_serves_lengths_that_change_just_before_the_call(group):
    problem = Problem("cuda", **MLA, group=group, lengths=(3000,) * 6)
    wanted = problem.lengths.clone()
    problem.call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        problem.call()
        torch.add(wanted, 0, out=problem.lengths)
        result = problem.call()
    for lengths in ([3000, 0, 1, 2, 3, 4], [5] * 6, [0] * 6, [700, 3000, 64, 1, 2999, 129]):
        wanted.copy_(torch.tensor(lengths))
        graph.replay()
        problem.verify(*result)


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_ways_of_appending_store_the_same(device, dtype):
    caches = [ng.KVCache.allocate(3, 8, 1, 576, value_dim=512, dtype=dtype, device=device) for _ in range(4)]
    q, k = randn(3, 17, 576, device=device).split([16, 1], 1)
    v, tail, lengths = k[..., :512].clone(), k[..., 512:].clone(), torch.tensor([1, 5, 8], device=device).int()
    rope, slots = ng.Rope.from_theta(64, 8, device=device), caches[0].slots(torch.arange(3, device=device), lengths - 1)
    ng.attention(q, caches[0], lengths, append=(k, k[..., :512]), rope=rope)
    ng.attention(q, caches[1], lengths, append=(tail, v), rope=rope)
    caches[2].append(k, v, slots, rope=rope.at(lengths - 1))
    caches[3].append(rope.at(lengths - 1).apply(tail), v, slots)
    assert caches[0].k.float().any()
    for cache in caches[1:]:
        assert same_bits(cache.k, caches[0].k) and (dtype == BF16 or same_bits(cache.k_scale, caches[0].k_scale))


@pytest.mark.parametrize("cache", [{}, FP8_CACHE], ids=["bf16", "fp8"])
def test_a_step_compiles(device, cache):
    torch._dynamo.reset()
    Problem(device, **MLA, **FUSED, **cache, group=16).check(torch.compile(ng.attention, fullgraph=True))


def test_a_cache_that_is_built_while_compiling_is_checked_too():
    @torch.compile(fullgraph=True)
    def attend(q, pool, first):
        k = 2 * pool
        return ng.attention(q, ng.KVCache(k, k[..., first : first + 32]), torch.tensor([4]))

    q, pool = torch.zeros(1, 2, 48), torch.arange(48.0).expand(1, 4, 1, 48).contiguous()
    assert torch.equal(attend(q, pool, 0)[0, 0], 2 * torch.arange(32.0))
    with pytest.raises(RuntimeError, match="is not the view"):
        attend(q, pool, 16)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_is_built_and_appended_to_while_compiling(dynamic):
    def steps(q, pool):
        for length in (1, 2):
            new = q[:, length - 1 : length]
            cache = ng.KVCache(pool[1], pool[1, ..., :32])
            out = ng.attention(q, cache, torch.tensor([length]), append=(new, new[..., :32]))
        return out

    q, pools = randn(1, 2, 48, device="cpu"), [torch.zeros(2, 1, 4, 1, 48, dtype=BF16) for _ in range(2)]
    assert torch.equal(torch.compile(steps, fullgraph=True, dynamic=dynamic)(q, pools[0]), steps(q, pools[1]))
    assert torch.equal(*pools)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_copy_keeps_its_values_in_its_keys(clone):
    cache = clone(ng.KVCache.allocate(1, 4, 1, 48, value_dim=32, dtype=torch.int8))
    cache.k.fill_(3)
    cache.k_scale.fill_(2)
    assert (ng.attention(torch.ones(1, 2, 48), cache, torch.tensor([4])) == 6).all()


def test_bad_caches_are_named():
    k, table, one = torch.zeros(2, 4, 1, 576, dtype=BF16), torch.zeros(1, 2, dtype=torch.int32), torch.ones(())
    two = torch.zeros(2, 4, 2, 576, dtype=BF16)
    ng.KVCache(k, k[..., :512])  # whose plan must not vouch for a v elsewhere
    for message, arguments, scales in (
        ("is not the view", (k, k[..., :512].clone()), {}),
        ("is not the view", (k, k.clone()[..., :512]), {}),
        ("is not the view", (k, k[..., 64:]), {}),
        ("has 2 KV heads", (two, two[..., :512]), {}),
        ("at most 64 more", (k, k[..., :256]), {}),
        ("up to 512", (k, k[..., :528]), {}),
        ("must be one table", (k, k[..., :512], (table, table)), {}),
        ("v_scale has no k_scale", (k, k[..., :512]), {"v_scale": one}),
    ):
        with pytest.raises(ValueError, match=message):
            ng.KVCache(*arguments, **scales)


def test_bad_arguments_are_named():
    cache, q = ng.KVCache.allocate(1, 4, 1, 576, value_dim=512), torch.zeros(1, 8, 576, dtype=BF16)
    for message, options in (
        (r"out has shape \[1, 8, 576\]; it must be \[1, 8, 512\]", {"out": q}),
        ("append's v has shape", {"append": (q[:, :1], q[:, :1])}),
        (r"must be \[1, 1, 576\] or \[1, 1, 64\]", {"append": (q[:, :1, :512],) * 2}),
        ("64 channels after the values", {"rope": ng.Rope.from_theta(128, 4)}),
    ):
        with pytest.raises(ValueError, match=message):
            ng.attention(q, cache, torch.tensor([1]), **options)
