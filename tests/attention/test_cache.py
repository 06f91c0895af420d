"""`KVCache.allocate`, `slots` and `append`, and `Rope` on its own."""

import math

import pytest
import torch
from attention_oracle import (
    BF16,
    FP8,
    FP16,
    INT8,
    Problem,
    assert_attention,
    assert_rows,
    assert_stored,
    assert_within,
    bits,
    dense_attention,
    poisoned,
    randn,
    rope_tables,
    rotated,
    same_bits,
)

import narrowgauge as ng


def numbers(values, device):
    return torch.as_tensor(values, dtype=torch.int32, device=device)


def poisoned_cache(device, dtype, scales, dim=128):
    """Five pages of 16 tokens in vLLM's layout, between two pages of guards."""
    memory = [poisoned(7, 2, 16, 2 * dim, dtype=dtype, device=device)]
    factors = {None: None, "tensor": torch.tensor(0.004), "head": torch.tensor([0.004, 0.03])}.get(scales)
    k_scale, v_scale = (None, None) if factors is None else (factors.to(device), 1.5 * factors.to(device))
    if scales == "token":
        memory.append(poisoned(7, 2, 2, 16, dtype=torch.float32, device=device))
        k_scale, v_scale = memory[1][1:-1].mT.unbind(1)
    k, v = memory[0][1:-1].transpose(1, 2).chunk(2, -1)
    return ng.KVCache(k, v, numbers([range(5)], device), k_scale=k_scale, v_scale=v_scale), memory


def assert_holds(cache, slots, k, v):
    place = slots.long() // cache.k.shape[1], slots.long() % cache.k.shape[1]
    for pool, scales, values in ((cache.k, cache.k_scale, k), (cache.v, cache.v_scale, v)):
        fitted = scales is not None and scales.ndim == 3
        scales = scales[place] if fitted else k.new_ones(()) if scales is None else scales
        assert_stored(bits(pool)[place].view(pool.dtype), scales, values, fitted)


@pytest.mark.parametrize("append", [ng.KVCache.append, ng.reference.append], ids=["op", "reference"])
@pytest.mark.parametrize(
    ("dtype", "scales", "dim", "style"),
    [
        (BF16, None, 128, None),
        (FP16, "head", 80, "gptj"),
        (FP8, "token", 128, "neox"),
        (FP8, "tensor", 256, None),
        (INT8, "token", 128, None),
        (INT8, "head", 16, "neox"),
    ],
    ids=str,
)
def test_append_writes_its_slots_and_skips_those_outside(device, append, dtype, scales, dim, style):
    cache, memory = poisoned_cache(device, dtype, scales, dim)
    slots = numbers([79, 0, 17, 16, 42, -1, 80, 2**31 - 1, -(2**31), -16], device)
    k, v = randn(10, 4, dim, device=device, dtype=FP16 if dtype == FP16 else BF16).chunk(2, 1)
    tables, positions = rope_tables(50, dim // 4, device), numbers(range(0, 50, 5), device)
    before = [bits(tensor).clone() for tensor in memory]
    append(cache, k, v, slots, rope=style and ng.Rope(*tables, style=style, positions=positions))
    k = rotated(k, *tables, positions, style).float().to(k.dtype) if style else k
    assert_holds(cache, slots[:5], k[:5], v[:5])
    for old, new in zip(before, memory, strict=True):
        changed = (old != bits(new)).any(1).any(-1 if new.dtype == dtype else 1)
        assert changed.flatten().nonzero().flatten().tolist() == [16 + slot for slot in (0, 16, 17, 42, 79)]


@pytest.mark.parametrize("dtype", [FP8, INT8], ids=str)
def test_per_token_scales_of_zeros_extremes_and_nan(device, dtype):
    cache, _ = poisoned_cache(device, dtype, "token")
    sizes = [0, 7, 2.0**-100, -(2.0**120), 7, 7]
    k = torch.tensor(sizes, dtype=BF16, device=device)[:, None, None].repeat(1, 2, 128)
    k[4, 0, 77], k[5, 0, 77] = math.inf, math.nan
    rope = ng.Rope(*rope_tables(1, 32, device), positions=numbers([0] * 6, device)) if dtype == FP8 else None
    cache.append(k, k, numbers(range(6), device), rope=rope)
    for pool, scales in ((cache.k, cache.k_scale), (cache.v, cache.v_scale)):
        values = pool[0, :6].double() * scales[0, :6, :, None]
        assert_within(values[:4], k[:4].double(), 2**-22 * k[:4].double().abs())
        assert not values[4:, 0, 77].isfinite().any()
        assert_rows(values[4:, 1], [7, 7], 1e-6)


def test_a_fixed_fp8_scale_saturates_only_finite_values(device):
    cache, _ = poisoned_cache(device, FP8, "tensor", 256)
    k = torch.tensor([1e30, -1e30, math.inf, math.nan], dtype=BF16, device=device)[:, None, None].repeat(1, 2, 256)
    cache.append(k, k, numbers(range(4), device))
    assert_rows(cache.k[0, :2], [448, -448])
    assert cache.v[0, 2:4].float().isnan().all()


def test_appending_no_tokens(device):
    cache, (memory,) = poisoned_cache(device, BF16, None)
    nothing = randn(0, 2, 128, device=device)
    cache.append(nothing, nothing, numbers([], device))
    assert memory.isnan().all()


@pytest.mark.parametrize(("dtype", "page_size"), [(BF16, None), (BF16, 16), (FP8, 16), (INT8, 16)], ids=str)
def test_allocate_prefill_and_decode(device, dtype, page_size):
    cache = ng.KVCache.allocate(3, 100, 2, 128, dtype=dtype, page_size=page_size, device=device)
    assert (cache.k_scale is None) == (dtype == BF16) and (cache.page_table is None) == (page_size is None)
    k, v = randn(2, 3, 100, 2, 128, device=device)
    v = v * 1000  # far outside what 8 bits hold without a scale
    rows, positions = torch.arange(3, device=device)[:, None], torch.arange(100, device=device)
    slots = cache.slots(rows, positions)
    cache.append(k, v, slots)
    assert_holds(cache, slots, k, v)

    stored = [
        (pool.double() * (1 if scales is None else scales[..., None])).reshape(3, -1, 2, 128)[:, :100]
        for pool, scales in ((cache.k, cache.k_scale), (cache.v, cache.v_scale))
    ]
    q, lengths = randn(3, 8, 128, device=device, seed=2), numbers([100, 1, 55], device)
    expected, _, spread = dense_attention(q[:, None], *stored, positions < lengths[:, None, None])
    assert_attention(ng.attention(q, cache, lengths, return_lse=True)[0][:, None], expected, spread, BF16)


@pytest.mark.parametrize("addressing", ["contiguous", "paged", "csr", "pair"])
def test_slots_follow_the_tables(device, addressing):
    problem = Problem(device, lengths=(37, 64, 20), capacity=64, addressing=addressing)
    rows, positions = numbers([0, 1, 2, 0, 1, -1, 3], device), numbers([36, 63, 0, -1, 64, 0, 0], device)
    slots = problem.cache.slots(rows, positions)
    for found, places in zip(slots if addressing == "pair" else [slots] * 2, problem.places, strict=True):
        page, offset = places[:, rows[:3], positions[:3]]
        assert found.tolist() == (page * problem.cache.k.shape[1] + offset).tolist() + [-1] * 4


def test_append_with_a_table_each_for_k_and_v(device):
    pool = poisoned(4, 16, 2, 128, dtype=BF16, device=device)
    cache = ng.KVCache(pool, pool, (numbers([[3]], device), numbers([[1]], device)))
    k, v = randn(2, 5, 2, 128, device=device)
    cache.append(k, v, cache.slots(numbers(0, device), numbers(range(5), device)))
    assert same_bits(pool[3, :5], k) and same_bits(pool[1, :5], v)
    assert pool.isfinite().sum() == k.numel() + v.numel()


@pytest.mark.parametrize(
    ("style", "dim", "pairs", "dtype"),
    [("neox", 128, 64, BF16), ("gptj", 128, 64, BF16), ("neox", 80, 10, FP16), ("gptj", 256, 3, FP16)],
    ids=str,
)
def test_rope_from_each_kind_of_table(device, style, dim, pairs, dtype):
    cos, sin = rope_tables(300, pairs, device)
    x, positions = randn(3, 7, 9, dim, device=device, dtype=dtype)[:, :, 2:7], numbers(range(0, 294, 14), device)
    expected = rotated(x, cos, sin, positions.view(3, 7), style).float().to(dtype)
    for rope in (
        ng.Rope(cos, sin, style=style, positions=positions),
        ng.Rope.from_table(torch.cat([cos, sin], 1).to(BF16), style=style).at(positions.view(3, 7)),
        ng.Rope.from_table(torch.stack([cos, sin], 2).flatten(1), interleaved=True, style=style, positions=positions),
    ):
        assert torch.equal(rope.apply(x), expected)
        assert torch.equal(ng.reference.apply_rope(rope, x), expected)
    assert rope.at(positions[:0]).apply(x[:0]).shape == (0, 7, 5, dim)
    assert rope.apply(x, out=x) is x and torch.equal(x, expected)


@pytest.mark.parametrize(("style", "partner"), [("neox", 64), ("gptj", 1)])
def test_angles_are_precise_far_along(device, style, partner):
    x = torch.zeros(2, 1, 128, dtype=BF16, device=device)
    x[..., 0] = 1
    y = ng.Rope.from_theta(128, 32768, style=style, device=device).at(numbers([4097, 32767], device)).apply(x)
    assert_rows(y[..., 0], [0.935, math.cos(32767)], 2**-8)
    assert_rows(y[..., partner], [0.355, math.sin(32767)], 2**-8)


def test_the_standard_frequencies(device):
    x = torch.zeros(1, 1, 128, dtype=BF16, device=device)
    x[..., :64] = 1
    y = ng.Rope.from_theta(128, 1000, 500_000.0, device=device).at(numbers([999], device)).apply(x)
    angles = [999 / 500_000 ** (pair / 64) for pair in range(64)]
    assert_rows(y[0, 0], [*map(math.cos, angles), *map(math.sin, angles)], 2**-8)


def test_a_position_outside_the_tables_gives_nan(device):
    x, tables = randn(5, 2, 128, device=device), rope_tables(8, 64, device)
    y = ng.Rope(*tables, positions=numbers([0, -1, 8, 2**31 - 1, 0], device)).apply(x)
    assert y[1:4].isnan().all() and torch.equal(y[::4], x[::4])
