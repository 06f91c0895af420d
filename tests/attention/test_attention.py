"""Each feature of `attention`, alone and combined."""

import math

import pytest
import torch
from attention_oracle import (
    BEAMS,
    BF16,
    DRAFTS,
    FP8,
    FP8_CACHE,
    FP16,
    FUSED,
    INT8,
    INT8_CACHE,
    PACKED,
    SHARED,
    TREE,
    Problem,
    assert_rows,
    check,
    ramp,
    same_bits,
)

import narrowgauge as ng

EDGES = (1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 1000)
LOGITS = {"window": 100, "softcap": 2.0, "sinks": torch.float32, "scale": 0.2}

CASES = {
    "default": {},
    "tile-edges": {"lengths": EDGES},
    "one-row": {"lengths": (2500,)},
    "one-token": {"lengths": (1,), "kv_heads": 1},
    "all-empty": {"lengths": (0, 0, 0)},
    "uneven": {"lengths": (3, 4000, 0, 70), "kv_heads": 3},
    "full-table": {"lengths": (64, 63, 64), "capacity": 64},
    "wide-table": {"capacity": 100_000},
    "no-lse": {"return_lse": False},
    "fp16": {"dtype": FP16},
    "scale": {"scale": 0.3},
    "negative-scale": {"scale": -0.1},
    "zero-scale": {"scale": 0.0},
    "sharp-scale": {"scale": 5.0},
    # Addressing
    "contiguous": {"addressing": "contiguous", "lengths": EDGES},
    "contiguous-full": {"addressing": "contiguous", "lengths": (77, 5, 77), "capacity": 77},
    "csr": {"addressing": "csr", "lengths": (0, *EDGES, 0)},
    "two-tables": {"addressing": "pair"},
    "page-1": {"page_size": 1},
    "page-7": {"page_size": 7, "lengths": EDGES},
    "page-256-int64": {"page_size": 256, "indices": torch.int64, "lengths": EDGES},
    # Cache formats
    "fp8-unscaled": {"cache_dtype": FP8},
    "fp8-tensor": {"cache_dtype": FP8, "scales": "tensor"},
    "fp8-token": FP8_CACHE | {"lengths": EDGES},
    "fp8-token-fp16": FP8_CACHE | {"dtype": FP16},
    "fp8-token-fp16-small-values": FP8_CACHE | {"dtype": FP16, "v_size": 2**-7},
    "fp8-token-fp16-large-values": FP8_CACHE | {"dtype": FP16, "v_size": 2**12},
    "int8-token": INT8_CACHE | {"lengths": EDGES},
    "int8-head-fp16": {"cache_dtype": INT8, "scales": "head", "dtype": FP16},
    "fp8-output": {"cache_dtype": FP8, "scales": ("token", "head"), "out_scale": 0.02},
    "fp8-output-saturates": {"cache_dtype": FP8, "scales": ("token", "head"), "out_scale": 0.0005},
    # Head sizes, and query heads per KV head
    "dim-16-group-3": {"dim": 16, "group": 3},
    "dim-48-group-5-int8": INT8_CACHE | {"dim": 48, "group": 5},
    "dim-64-group-1": {"dim": 64, "group": 1, "kv_heads": 5},
    "dim-80-group-6-fp8": FP8_CACHE | {"dim": 80, "group": 6},
    "dim-96-group-71": {"dim": 96, "group": 71, "kv_heads": 1},
    "dim-240-group-12": {"dim": 240, "group": 12, "dtype": FP16},
    "dim-256-group-16-fp8": FP8_CACHE | {"dim": 256, "group": 16},
    "group-7": {"group": 7},
    "group-48": {"group": 48},
    # Logits
    **{f"window-{size}": {"window": size, "lengths": EDGES} for size in (1, 16, 100, 999, 2**40)},
    "sinks": {"sinks": torch.float32},
    "sinks-split": {"sinks": torch.float32, "lengths": (3000,), "scale": 0.01},
    "softcap": {"softcap": 1.5},
    "softcap-50": {"softcap": 50.0},
    "softcap-huge": {"softcap": 1e9},
    "softcap-saturated": {"softcap": 30.0, "scale": 4.0},
    # Several new tokens
    "one-draft": {"new": 1},
    "drafts": DRAFTS | {"lengths": EDGES},
    "three-drafts": {"new": 3},
    "64-drafts": {"new": 64, "lengths": (64, 500, 97, 20)},
    "150-drafts": {"new": 150, "lengths": (150, 333), "kv_heads": 1},
    "packed": PACKED,
    "packed-with-spare-tokens": {"new": (2, 0, 4, 1, 1, 1), "outside": (2, 3)},
    "tree": TREE | {"lengths": EDGES},
    "tree-window": TREE | {"window": 30, "lengths": EDGES},
    "tree-window-inside-drafts": TREE | {"window": 2},
    "drafts-window": DRAFTS | LOGITS | {"lengths": EDGES},
    "drafts-window-inside-drafts": DRAFTS | LOGITS | {"window": 2},
    "tree-bits": {"new": 40, "mask": torch.uint32, "lengths": (40, 300, 77, 9)},
    "packed-tree": PACKED | {"mask": torch.bool},
    "packed-tree-bits-by-token": {"new": (20, 1, 0, 7, 17, 2), "mask": torch.int16, "mask_by_token": True},
    # Beams and shared prefixes
    "beams": BEAMS,
    "one-beam": {"beams": 1},
    "three-beams-of-any-length": {"beams": 3},
    "seventeen-beams": {"beams": 17, "lengths": (70,) * 17},
    "beams-contiguous": BEAMS | {"addressing": "contiguous"},
    "beams-prompt": BEAMS | {"shared": (100, 32)},
    "shared": SHARED,
    "shared-nothing": SHARED | {"shared": (0, 0)},
    "shared-everything": {"lengths": (170, 170, 170, 64, 64, 64), "shared": (170, 64)},
    "shared-past-a-rows-end": {"lengths": (200, 100, 0, 50, 1, 90), "shared": (170, 21)},
    "shared-by-one-row": {"lengths": (200, 50, 7), "shared": (128, 50, 3)},
    "64-rows-on-one-prefix": {"lengths": tuple(range(520, 584)), "shared": (520,), "kv_heads": 1},
    # The fused step
    "append": {"append": True, "lengths": (0, *EDGES)},
    "fused": FUSED | {"lengths": (0, *EDGES)},
    "fused-fills-the-table": FUSED | {"lengths": (64, 1, 64), "capacity": 64},
    "fused-fp8": FUSED | FP8_CACHE,
    "fused-drafts-int8": FUSED | INT8_CACHE | DRAFTS | {"lengths": (0, *EDGES)},
    "fused-gptj-partial": {"append": True, "rope": "gptj", "pairs": 12, "positions": True, "dim": 64, "dtype": FP16},
    "fused-neox-partial-saturating": FUSED | {"pairs": 10, "dim": 80, "cache_dtype": FP8, "scales": "head"},
    "fused-64-drafts": FUSED | {"new": 64, "lengths": (64, 500, 97, 20)},
    "rope-without-append": {"rope": "gptj"},
    # Together
    "fused-beams-prompt": BEAMS | FUSED | {"shared": (100, 32)},
    "fused-tokens-inside-the-prefix": FUSED | DRAFTS | {"lengths": (200, 171, 170, 333, 21, 9), "shared": (170, 21)},
    "shared-tree-window-sinks": SHARED | TREE | LOGITS | FP8_CACHE | {"addressing": "csr"},
    "scaled-bf16-contiguous-fused": FUSED | PACKED | {"scales": ("head", "tensor"), "addressing": "contiguous"},
    "everything": BEAMS
    | FUSED
    | LOGITS
    | INT8_CACHE
    | {
        "new": (3, 3, 3, 3, 1, 1, 1, 1),
        "outside": (0, 2),
        "mask": torch.int32,
        "shared": (90, 20),
        "addressing": "pair",
        "page_size": 24,
        "positions": True,
        "indices": torch.int64,
        "sinks": BF16,
        "out_scale": 0.01,
    },
}


@pytest.mark.parametrize("name", CASES)
def test_against_the_formula(device, name):
    check(device, **CASES[name])


@pytest.mark.parametrize("name", ["uneven", "fused-fp8", "shared", "packed-tree", "everything"])
def test_the_same_bits_on_every_run(device, name):
    problem = Problem(device, **CASES[name])
    first = problem.call()
    problem.verify(*first)
    for _ in range(200 if device == "cuda" else 2):
        assert all(map(same_bits, problem.call(), first))


@pytest.mark.parametrize("name", ["default", "no-lse", "fp8-output", "everything"])
def test_the_pytorch_form(device, name):
    Problem(device, **CASES[name]).check(ng.reference.attention)


@pytest.mark.parametrize("name", ["default", "everything"])
def test_fp32_on_a_cpu(name):
    out, _ = check("cpu", **CASES[name] | {"dtype": torch.float32})
    assert out.dtype in (torch.float32, FP8)


def test_thousands_of_requests(device):
    rows = 5000 if device == "cuda" else 1100
    check(device, lengths=tuple(row * 7 % 23 for row in range(rows)), kv_heads=1)


def test_an_output_scale_in_a_tensor_is_read_at_each_call(device):
    scale = torch.tensor([0.05], device=device)
    problem = Problem(device, out_scale=scale)
    problem.check()
    scale.fill_(0.001)
    assert problem.check()[0].float().abs().max() == 448


def test_no_rows_and_no_new_tokens(device):
    problem = Problem(device, **DRAFTS)
    out, lse = ng.attention(problem.q[:, :0], problem.cache, problem.lengths, return_lse=True)
    assert out.shape == (6, 0, 8, 128) and lse.shape == (6, 0, 8)
    cache = ng.KVCache(problem.cache.k, problem.cache.v, problem.cache.page_table[:0])
    out, lse = ng.attention(problem.q[:0, 0], cache, problem.lengths[:0], return_lse=True)
    assert out.shape == (0, 8, 128) and lse.shape == (0, 8)


def test_the_fused_step_equals_its_parts(device):
    fused, parts = (Problem(device, **FUSED, **FP8_CACHE) for _ in range(2))
    fused.check()
    places = parts.lengths - 1
    rope = parts.options["rope"].at(places)
    slots = parts.cache.slots(torch.arange(parts.rows, device=device), places)
    parts.cache.append(*parts.options["append"], slots, rope=rope)
    assert all(map(same_bits, fused.memory, parts.memory))
    parts.verify(*ng.attention(rope.apply(parts.q), parts.cache, parts.lengths, return_lse=True))


def test_out_may_be_q(device):
    problem = Problem(device, lengths=(3000, 5, 0, 700))
    expected, q = problem.check()[0], problem.q
    assert problem.call(out=q)[0] is q
    assert same_bits(q, expected)


@pytest.mark.parametrize("where", ["q", "k", "v", "v-inf"])
def test_a_nan_in_real_data_comes_out(device, where):
    problem = Problem(device, lengths=(40, 2000, 70))
    page = problem.table[1, 0, 50]
    target = {"q": problem.q[1, :4], "k": problem.cache.k[page, 3, 0]}.get(where, problem.cache.v[page, 3, 0])
    target[..., 5] = math.inf if where == "v-inf" else math.nan
    out, _ = problem.check(ignored=[1])
    assert not out[1, :4, 5].isfinite().any()
    assert out[1, 4:].isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("which", [0, 1], ids=["k", "v"])
def test_per_token_scales_carry_an_appended_nan(device, which, value):
    problem = Problem(device, **FUSED, **INT8_CACHE, **DRAFTS)
    problem.options["append"][which][2, 0, :, 9] = value
    out, _ = problem.check(ignored=[2])
    assert not out[2, :, :, 9].isfinite().any()


def test_padding_never_reaches_a_result(device):
    for cache in ({}, {"cache_dtype": FP8}):
        out, lse = check(device, lengths=(11,), values=ramp, **cache)
        assert_rows(out, [5])
        assert_rows(lse, [math.log(11)], 1e-5)


def test_empty_rows_are_written(device):
    out, lse = check(device, lengths=(5, 0, 9, 0), values=ramp)
    assert_rows(out, [2, 0, 4, 0])
    assert_rows(lse, [math.log(5), -math.inf, math.log(9), -math.inf], 1e-5)


def test_queries_before_the_first_token_are_empty(device):
    out, lse = check(device, lengths=(2,), values=lambda row, position, head: position + 1, **TREE, allowed=[1])
    assert_rows(out[0], [0, 0, 1.5, 1.5])
    assert_rows(lse[0], [-math.inf, -math.inf, math.log(2), math.log(2)], 1e-5)


def test_a_sink_takes_weight_and_counts_in_the_lse(device):
    problem = Problem(device, lengths=(5, 0), values=ramp, sinks=torch.float32)
    problem.options["sinks"].fill_(math.log(3))
    out, lse = problem.check()
    assert_rows(out, [10 / 8, 0])
    assert_rows(lse, [math.log(8), math.log(3)], 1e-5)
    problem.options["sinks"][:] = torch.tensor([-math.inf, 200.0]).repeat(4)
    assert_rows(problem.run()[0][0], [2, 0] * 4)


@pytest.mark.parametrize("name", [name for name in CASES if "group" in name])
def test_query_heads_read_their_own_kv_head(device, name):
    settings = CASES[name] | {"lengths": (20,), "kv_heads": 2}
    out, _ = check(device, values=lambda row, position, head: head + 1, **settings)
    assert_rows(out[0], [1] * settings["group"] + [2] * settings["group"], 2**-6 * ("scales" in settings))


@pytest.mark.parametrize(("length", "window", "expected"), [(10, 4, 7.5), (10, 1, 9), (20, 4, 17.5), (32, 17, 23)])
def test_the_window_counts_the_current_token(device, length, window, expected):
    out, lse = check(device, lengths=(length,), values=ramp, window=window)
    assert_rows(out, [expected])
    assert_rows(lse, [math.log(window)], 1e-5)


@pytest.mark.parametrize("group", [1, 16])
def test_a_tree_is_not_a_chain(device, group):
    settings = {"lengths": (5,), "values": ramp, "new": 3, "mask": torch.bool, "group": group}
    assert_rows(check(device, **settings, allowed=[[1, 0, 0], [1, 1, 0], [1, 0, 1]])[0][0], [1, 1.5, 1.75])
    assert_rows(check(device, **settings, allowed=[[1, 0, 0], [1, 1, 0], [1, 1, 1]])[0][0], [1, 1.5, 2])
    assert_rows(check(device, **settings, allowed=[1])[0][0], [2, 2, 2])


@pytest.mark.parametrize("repeats", [1, 64])
def test_each_position_comes_from_its_own_beam(device, repeats):
    sources = (torch.arange(64) % 4)[:, None].repeat(1, 4 * repeats)
    sources[61] = torch.tensor([0, 3, 3, 2]).repeat(repeats)
    settings = {"lengths": (4 * repeats,) * 64, "beams": 4, "sources": sources}
    out, _ = check(device, **settings, values=lambda row, position, head: row % 4)
    assert_rows(out, [2 if row == 61 else row % 4 for row in range(64)])
