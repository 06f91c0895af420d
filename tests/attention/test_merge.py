import math

import pytest
import torch
from attention_oracle import BF16, FP16, Problem, assert_attention, assert_rows, assert_within, precision, randn
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import narrowgauge as ng

FP32 = torch.float32


def assert_merged(result, outs, logs, dim=0, base=math.e, scale=1.0):
    """`logs` are natural logarithms in float64, with -inf for an empty part."""
    top = logs.amax(dim, keepdim=True).clamp_min(-1e300)
    weights = (logs - top).exp()
    total = weights.sum(dim, keepdim=True)
    terms = scale * (weights / total.clamp_min(1))[..., None] * outs.double().nan_to_num(0, 0, 0)
    expected, expected_lse = terms.sum(dim), (top + total.log()).squeeze(dim) / math.log(base)
    assert result[0].dtype == outs.dtype and result[1].dtype == FP32
    # One rounding of the result, and fp32's error in each weight.
    rounding = precision(outs.dtype) / 2 * expected.abs().clamp_min(torch.finfo(outs.dtype).tiny)
    assert_within(result[0], expected, rounding + 2**-17 * terms.abs().sum(dim))
    assert_within(result[1], expected_lse, 1e-4, "log-sum-exps")


def parts(shape, device, dtype=BF16, seed=0):
    """Values and log-sum-exps. A sixth of the parts are empty, and hold NaN."""
    outs = randn(*shape, device=device, dtype=dtype, seed=seed)
    lse = 3 * randn(*shape[:-1], device=device, dtype=FP32, seed=seed + 1)
    empty = randn(*shape[:-1], device=device, seed=seed + 2) > 1
    return outs.masked_fill(empty[..., None], math.nan), lse.masked_fill(empty, -math.inf)


def as_pairs(lse):
    """(max, sum) pairs as Helix sends them, and the logarithms that they stand for."""
    sums = torch.where(lse.isinf(), 0, 1 + 40 * randn(*lse.shape, device=lse.device, dtype=FP32).abs())
    return torch.stack([lse, sums], -1), lse.double() + sums.double().log()


@pytest.mark.parametrize(
    ("count", "width"), [(1, 16), (2, 128), (3, 72), (8, 512), (33, 128), (256, 16), (5, 2048), (300, 1)]
)
def test_any_number_of_parts_and_width(device, count, width):
    outs, lse = parts((count, 5, 3, width), device)
    assert_merged(ng.merge_attention(outs, lse), outs, lse.double())


@pytest.mark.parametrize("merge", [ng.merge_attention, ng.reference.merge_attention], ids=["op", "reference"])
@pytest.mark.parametrize("dim", [0, 1, 2], ids=["ranks-first", "tokens-ranks-heads", "tokens-heads-ranks"])
def test_helix_layouts(device, merge, dim):
    shape = [7, 3]
    shape.insert(dim, 8)
    outs, lse = parts((*shape, 512), device, FP16)
    stats, logs = as_pairs(lse)
    result = merge(outs, stats, dim=dim, scale=0.7)
    assert_merged(result, outs, logs, dim, scale=0.7)
    assert result[0].shape == (7, 3, 512) and result[0].is_contiguous()


def test_base_two(device):
    outs, lse = parts((2, 9, 4, 128), device)
    assert_merged(ng.merge_attention(outs, lse, base=2), outs, lse.double() * math.log(2), base=2)
    outs, lse = parts((8, 7, 3, 512), device, FP16)
    stats, _ = as_pairs(lse)
    logs = lse.double() * math.log(2) + stats[..., 1].double().log()
    assert_merged(ng.merge_attention(outs, stats, base=2), outs, logs, base=2)


def test_fp32_values_with_16_bit_stats(device):
    outs, lse = parts((4, 6, 128), device, FP32)
    assert_merged(ng.merge_attention(outs, lse.to(BF16), dim=-2), outs, lse.to(BF16).double(), dim=1)


def merge_two(device, first, second):
    values, lse = torch.tensor([first, second], device=device).unbind(1)
    return ng.merge_attention(values.to(BF16)[:, None, None].repeat(1, 1, 128), lse[:, None])


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_empty_parts(device, empty):
    out, lse = merge_two(device, (0, empty), (0, empty))
    assert (out == 0).all() and lse == -math.inf
    for garbage in (math.nan, math.inf):
        out, lse = merge_two(device, (garbage, empty), (3, 0.5))
        assert (out == 3).all()
        assert_rows(lse, [0.5], 1e-6)


def test_the_base_is_e(device):
    out, lse = merge_two(device, (0, 0), (4, math.log(3)))
    assert (out == 3).all()
    assert_rows(lse, [math.log(4)], 1e-6)


@pytest.mark.parametrize("shift", [-5000.0, 5000.0])
def test_large_logits_do_not_overflow(device, shift):
    out, lse = merge_two(device, (1, shift), (3, shift))
    assert (out == 2).all()
    assert_rows(lse, [shift + math.log(2)], 1e-3)


def test_a_nan_in_a_real_part_comes_out(device):
    out, lse = merge_two(device, (1, math.nan), (3, 0.5))
    assert out.isnan().all() and lse.isnan()
    out, lse = merge_two(device, (math.nan, 0), (3, 0.5))
    assert out.isnan().all() and lse.isfinite()


def test_no_tokens_and_no_parts(device):
    outs, lse = parts((2, 0, 3, 128), device)
    assert [tensor.shape for tensor in ng.merge_attention(outs, lse)] == [(0, 3, 128), (0, 3)]
    out, total = ng.merge_attention(outs, lse, dim=1)
    assert_rows(out, [0, 0])
    assert_rows(total, [-math.inf] * 2)


def test_shards_of_a_sequence_merge_into_the_whole(device):
    problem = Problem(device, lengths=(300, 40, 0, 129))
    shards = [
        ng.attention(
            problem.q,
            ng.KVCache(problem.cache.k, problem.cache.v, problem.cache.page_table[:, start // 16 :]),
            (problem.lengths - start).clamp(0, 128),
            return_lse=True,
        )
        for start in (0, 128, 256)
    ]
    out, lse = ng.merge_attention(*map(torch.stack, zip(*shards, strict=True)))
    expected, expected_lse, spread = (tensor[:, 0] for tensor in problem.expected())
    assert_attention(out, expected, 2**0.5 * spread, BF16)  # each shard's result is rounded as well
    assert_within(lse, expected_lse, 1e-3)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=5),
    width=st.sampled_from([72, 127, 128]),
    offset=st.sampled_from([0, 1, 8]),
    step=st.sampled_from([1, 1, 2]),
    data=st.data(),
)
def test_any_axis_and_strides(device, shape, width, offset, step, data):
    axes = range(len(shape))
    order, dim = data.draw(st.permutations(axes)), data.draw(st.sampled_from(axes))
    outs, lse = parts((*shape, offset + width * step), device)
    outs, lse = outs[..., offset::step].permute(*order, -1), lse.permute(order)
    lse = lse.contiguous() if data.draw(st.booleans()) else lse
    assert_merged(ng.merge_attention(outs, lse, dim=dim), outs, lse.double(), dim)
