import gc

import pytest
import torch
from fp8_oracle import E4M3, E5M2, FP8_SUMS, ROWS, TILES, assert_grouped, random_fp8, same_bits, values_of
from linear_oracle import assert_finished, randn
from torch._dynamo.testing import CompileCounter

import narrowgauge as ng

COUNTS = [0, 70, 1, 0, 300, 128, 32, 0]


def varied(rows, width, device, dtype=torch.bfloat16):
    """Rows and columns differ in size, so that a scale from the wrong block shows."""
    sizes = randn(rows, 1, device=device, seed=2).mul(2).exp() * randn(width, device=device, seed=3).exp()
    return (randn(rows, width, device=device) * sizes).clamp(-6e4, 6e4).to(dtype)


def assert_split(q, parts, block=ROWS, dtype=E4M3, power_of_two=True, rowwise=True, columnwise=True):
    assert len(q) == len(parts) and q.splits.tolist() == [len(part) for part in parts]
    for expert, part in zip(q, parts, strict=True):
        for found, wanted, values in zip(expert, (rowwise, columnwise), (part, part.T), strict=True):
            if not wanted:
                assert found is None
                continue
            expected = ng.reference.quantize_fp8(values, block=block, dtype=dtype, power_of_two=power_of_two)
            assert (found.shape, found.block, found.scales.shape) == (
                values.shape,
                expected.block,
                expected.scales.shape,
            )
            assert not len(part) or (same_bits(found.data, expected.data) and same_bits(found.scales, expected.scales))


@pytest.mark.parametrize("listed", [False, True], ids=["tensor", "list"])
@pytest.mark.parametrize(
    ("width", "source", "options"),
    [
        (392, torch.bfloat16, {}),
        (392, torch.bfloat16, {"columnwise": False, "dtype": E5M2}),
        (256, torch.float16, {"rowwise": False, "power_of_two": False}),
        (131, torch.float32, {"power_of_two": False}),
        (392, torch.bfloat16, {"block": TILES}),
        (392, torch.float32, {"block": None, "power_of_two": False}),
    ],
)
def test_each_expert_is_quantised_as_if_alone(device, width, source, options, listed):
    x = varied(sum(COUNTS), width, device, source)
    q = ng.split_quantize(x, COUNTS if listed else torch.tensor(COUNTS, device=device), **options)
    assert_split(q, x.split(COUNTS), **options)
    assert_split(ng.reference.split_quantize(x, COUNTS, **options), x.split(COUNTS), **options)


@pytest.mark.parametrize("experts", [1, 65, 300, 800])
def test_many_listed_experts(device, experts):
    counts = [(7 * expert + 3) % 5 for expert in range(experts)]
    x = varied(sum(counts), 16, device)
    assert_split(ng.split_quantize(x, counts), x.split(counts))


@pytest.mark.parametrize(("experts", "block"), [(1, ROWS), (7, ROWS), (7, None), (300, ROWS)])
def test_separate_tensors(device, experts, block):
    counts = (COUNTS[1:] + [2] * experts)[:experts]
    parts = [part.clone() for part in varied(sum(counts), 137, device)[:, 1:].split(counts)]
    parts[0] = parts[0].T.contiguous().T
    assert_split(ng.split_quantize(parts, block=block), parts, block)
    assert_split(ng.reference.split_quantize(parts, block=block), parts, block)


def test_strided_input(device):
    x = varied(200, 2 * sum(COUNTS), device)[3:, ::2].T
    assert_split(ng.split_quantize(x, COUNTS), x.split(COUNTS))


@pytest.mark.parametrize("block", [ROWS, TILES, None])
def test_rows_past_a_count_never_reach_a_scale(device, block):
    x, counts = torch.full((4, 64, 256), torch.nan, dtype=torch.bfloat16, device=device), [3, 0, 1, 64]
    for rows, count in zip(x, counts, strict=True):
        rows[:count] = 7
    q = ng.split_quantize(x, torch.tensor(counts, device=device), block=block)
    for copy in (copy for expert in q for copy in expert if copy.data.numel()):
        assert (copy.scales == 2**-6).all() and (copy.data.float() == 448).all()
    assert_split(q, [rows[:count] for rows, count in zip(x, counts, strict=True)], block)


def test_a_batch_needs_no_splits(device):
    x = varied(3 * 200, 136, device).view(3, 200, 136)
    assert_split(ng.split_quantize(x, block=TILES), list(x), TILES)


@pytest.mark.parametrize(
    ("given", "used"), [([-5, 101, 2**40, 7], [0, 101, 199, 0]), ([3, 0, 4, 1], [3, 0, 4, 1]), ([0] * 4, [0] * 4)]
)
def test_device_splits_are_bounded(device, given, used):
    x = varied(300, 392, device)
    assert_split(ng.split_quantize(x, torch.tensor(given, device=device)), x[: sum(used)].split(used))


def test_no_rows(device):
    x = torch.zeros(0, 128, dtype=torch.bfloat16, device=device)
    for splits in ([0, 0, 0], torch.zeros(3, dtype=torch.int32, device=device), []):
        assert_split(ng.split_quantize(x, splits), [x] * len(splits))


def test_no_experts_or_no_columns(device):
    x = torch.ones(10, 16, device=device)
    assert len(ng.split_quantize(x, torch.zeros(0, dtype=torch.int32, device=device))) == 0
    assert ng.split_quantize(x[:, :0], [4, 6]).splits.tolist() == [4, 6]


def test_zero_tiny_and_non_finite_blocks(device):
    x = torch.full((6, 128), 7.0, dtype=torch.bfloat16, device=device)
    x[0], x[1], x[2, 5], x[4, 9] = 0, 1e-38, torch.inf, torch.nan
    q = ng.split_quantize(x, [1, 1, 2, 1, 1])
    assert not q[0].rowwise.dequantize().any() and not q[0].columnwise.dequantize().any()
    assert q[2].rowwise.dequantize().isfinite().all(1).tolist() == [False, True]
    assert q[2].columnwise.dequantize().isfinite().all(1).tolist() == [column != 5 for column in range(128)]
    assert q[3].rowwise.dequantize().isnan().all() and (q[-1].columnwise.dequantize() == 7).all()
    assert_split(ng.split_quantize(x[:2], [1, 1]), x[:2].split(1))


def test_the_amax_floor(device):
    x = torch.tensor([0.0, 3.0, 7 * 2**10, torch.nan], dtype=torch.bfloat16, device=device)[:, None].repeat(1, 128)
    q = ng.split_quantize(x, [1] * 4, amax_floor=448)
    for direction in range(2):
        assert [expert[direction].scales.max().item() for expert in q][:3] == [1, 1, 16]
        assert q[3][direction].scales.isnan().all()


def test_views_share_one_allocation_and_keep_it_alive(device):
    x = varied(sum(COUNTS), 392, device)
    experts = list(ng.split_quantize(x, COUNTS))
    gc.collect()
    ng.split_quantize(-x, COUNTS)
    assert len({t.untyped_storage().data_ptr() for e in experts for t in (e.rowwise.data, e.rowwise.scales)}) == 1
    assert same_bits(experts[1].rowwise.data, ng.reference.quantize_fp8(x[:70], power_of_two=True).data)


def test_later_changes_to_the_splits_do_not_count(device):
    x, splits = varied(10, 392, device), torch.tensor([3, 7], device=device)
    q = ng.split_quantize(x, splits)
    splits.fill_(5)
    assert_split(q, x.split([3, 7]))


@pytest.mark.parametrize("block", [ROWS, TILES])
def test_grouped_matmul_takes_it_whole(device, block):
    x, b = varied(sum(COUNTS), 392, device), random_fp8(len(COUNTS), 144, 392, device=device, block=TILES)
    q = ng.split_quantize(x, COUNTS, block=block)
    a = ng.FP8Tensor.cat([expert.rowwise for expert in q])
    assert_grouped(ng.grouped_matmul(q, b), a, b, COUNTS)
    assert_grouped(ng.grouped_matmul(q, b, COUNTS), a, b, COUNTS)


@pytest.mark.parametrize(
    ("counts", "n", "k", "dtype"),
    [
        (COUNTS, 392, 272, torch.bfloat16),
        (COUNTS, 131, 203, torch.float32),
        ([(37 * expert) % 170 for expert in range(140)], 256, 384, torch.bfloat16),
        ([0, 0], 16, 16, torch.float32),
    ],
)
def test_the_weight_gradient(device, counts, n, k, dtype):
    splits, rows = torch.tensor(counts, device=device), sum(counts) + 9
    dy, x = randn(rows, n, device=device), randn(rows, k, device=device, seed=2)
    dy[-9:], x[-9:] = torch.nan, torch.nan
    dy, x = ng.split_quantize(dy, splits, dtype=E5M2), ng.split_quantize(x, splits)
    before = randn(len(counts), n, k, device=device, dtype=dtype)
    alone = ng.weight_gradient(dy, x, out=torch.full_like(before, torch.nan))
    added = ng.weight_gradient(dy, x, accumulate=True, out=before.clone())
    for expert, pair in enumerate(zip(dy, x, strict=True)):
        operands = [values_of(side.columnwise) for side in pair]
        assert_finished(alone[expert], *operands, FP8_SUMS)
        assert_finished(added[expert], *operands, FP8_SUMS, residual=before[expert])


def test_a_nan_stays_in_its_own_experts_gradient(device):
    x = randn(100, 272, device=device)
    x[40:45] = torch.nan
    q = ng.split_quantize(x, [40, 0, 5, 55])
    assert ng.weight_gradient(q, q).isfinite().all((1, 2)).tolist() == [True, True, False, True]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole(device, backend):
    def run(x, b, splits):
        q, parts = ng.split_quantize(x, splits), ng.split_quantize([x[:5], x[5:]], columnwise=False)
        return ng.grouped_matmul(q, b), ng.weight_gradient(q, q), ng.grouped_matmul(parts, b)

    x, b = randn(100, 272, device=device), random_fp8(2, 144, 272, device=device, block=TILES)
    for splits in ([30, 70], torch.tensor([60, 3], device=device)):
        found = torch.compile(run, fullgraph=True, backend=backend)(x, b, splits)
        assert all(map(torch.equal, found, run(x, b, splits)))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([4, -1, 7],), {}, "0 or more"),
        (([4, 5],), {}, "sums to 9"),
        (([4, 7],), {}, "sums to 11"),
        (([4.0, 6.0],), {}, "list of integers"),
        ((), {}, "splits is missing"),
        ((torch.ones(2),), {}, "torch.int32"),
        ((torch.ones(2, 1).int(),), {}, r"\(2,\)"),
        (([10],), {"rowwise": False, "columnwise": False}, "one True"),
        (([10],), {"block": (1, None)}, "whole expert"),
        (([10],), {"dtype": torch.int8}, "dtype"),
        (([10],), {"amax_floor": -1}, "amax_floor"),
        (([10],), {"amax_floor": torch.nan}, "amax_floor"),
    ],
)
def test_bad_options(device, arguments, options, message):
    arguments = [given.to(device) if torch.is_tensor(given) else given for given in arguments]
    for function in (ng.split_quantize, ng.reference.split_quantize):
        with pytest.raises((TypeError, ValueError), match=message):
            function(torch.ones(10, 200, device=device), *arguments, **options)


def test_one_graph_serves_any_row_count():
    counter, b = CompileCounter(), random_fp8(2, 16, 16, device="cpu", block=TILES)
    run = torch.compile(lambda x, s: ng.grouped_matmul(ng.split_quantize(x, s), b), fullgraph=True, backend=counter)
    for rows in range(10, 400, 33):
        x, splits = randn(rows, 16, device="cpu"), torch.tensor([3, rows - 3])
        assert torch.equal(run(x, splits), ng.grouped_matmul(ng.split_quantize(x, splits), b))
    assert counter.frame_count <= 2


def test_bad_operands():
    x = torch.ones(10, 16)
    q, rowwise = ng.split_quantize(x, [4, 6]), ng.split_quantize(x, [4, 6], columnwise=False)
    for call, message in (
        (lambda: ng.split_quantize([x, x[:, :8]]), "differ only in their rows"),
        (lambda: ng.split_quantize([]), "at least one"),
        (lambda: ng.split_quantize([x], [10]), "leave it out"),
        (lambda: ng.split_quantize("x", [10]), "a tensor"),
        (lambda: ng.split_quantize(x[None], [11]), "capacity"),
        (lambda: q[2], "2 experts"),
        (lambda: ng.weight_gradient(q, rowwise), "x has no columnwise copy"),
        (lambda: ng.weight_gradient(q, ng.split_quantize(x, [10])), "same rows and splits"),
        (lambda: ng.weight_gradient(q, ng.split_quantize(x, [9, 1])), "same rows and splits"),
        (lambda: ng.weight_gradient(x, q), "SplitTensor"),
        (lambda: ng.grouped_matmul(q, ng.quantize_fp8(x.expand(2, -1, -1)), [9, 1]), "what a was split by"),
        (lambda: ng.grouped_matmul(q, ng.quantize_fp8(x[None])), "among 2 experts"),
        (lambda: ng.grouped_matmul(ng.quantize_fp8(x), ng.quantize_fp8(x[None])), "splits is missing"),
    ):
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            call()
