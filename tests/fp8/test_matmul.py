"""`matmul` and `grouped_matmul`, as users call them."""

import pytest
import torch
from fp8_oracle import E4M3, E5M2, E8M0, ROWS, TILES, assert_grouped, assert_matmul, constant_fp8, random_fp8
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_oracle import randn

import narrowgauge as ng

BF16 = torch.bfloat16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("rows", [1, 7, 16, 33, 100, 700])
@pytest.mark.parametrize(("n", "k"), [(576, 960), (1, 1), (259, 131), (2112, 2048)])
def test_any_size(device, rows, n, k):
    a, b = (
        ng.quantize_fp8(randn(rows, k, device=device)),
        ng.quantize_fp8(randn(n, k, device=device, seed=2), block=TILES),
    )
    for matmul in (ng.matmul, ng.reference.matmul):
        y = matmul(a, b)
        assert y.dtype == BF16 and y.is_contiguous()
        assert_matmul(y, a, b)


@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ({}, {"block": ROWS}, torch.float32),
        ({"block": TILES, "scales": E8M0}, {"block": TILES, "scales": BF16}, torch.float16),
        ({"block": (1, None), "scales": torch.float16}, {"block": (1, None), "dtype": E5M2}, BF16),
        ({"block": (None, None), "dtype": E5M2}, {"block": (None, None), "dtype": E5M2}, BF16),
    ],
    ids=["rows-by-rows", "narrow-scales", "per-row", "per-tensor"],
)
def test_formats(device, rows, first, second, dtype):
    a, b = random_fp8(rows, 700, device=device, **first), random_fp8(272, 700, device=device, seed=1, **second)
    y = ng.matmul(a, b, out_dtype=dtype)
    assert y.dtype == dtype
    assert_matmul(y, a, b)


def _relaid(t, offset, transposed):
    def move(tensor):
        shape = [size + offset for size in tensor.shape[-2:]]
        around = tensor.new_full((*tensor.shape[:-2], *(shape[::-1] if transposed else shape)), torch.nan)
        return (around.mT if transposed else around)[..., offset:, offset:].copy_(tensor)

    return ng.FP8Tensor(move(t.data), move(t.scales), t.block)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.sampled_from([2, 30, 130]), st.integers(1, 200), st.integers(1, 400), st.sampled_from([0, 1, 16]), st.booleans()
)
@pytest.mark.parametrize("device", DEVICES)
def test_any_strides(device, rows, n, k, offset, transposed):
    a, b = random_fp8(rows, k, device=device), random_fp8(n, k, device=device, block=TILES, seed=1)
    out = torch.empty(n, rows, dtype=BF16, device=device).T if transposed else None
    assert_matmul(ng.matmul(_relaid(a, offset, transposed), _relaid(b, offset, not transposed), out=out), a, b)


@pytest.mark.parametrize("rows", [1, 40, 128])
@pytest.mark.parametrize(("n", "k"), [(512, 128), (128, 512)])
def test_a_batch_of_heads_in_place(device, rows, n, k):
    a = random_fp8(rows, 16, k, device=device).transpose(0, 1)
    b, out = (
        random_fp8(16, n, k, device=device, block=TILES, seed=1),
        torch.empty(rows, 16, n, dtype=BF16, device=device),
    )
    ng.matmul(a, b, out=out.transpose(0, 1))
    assert_matmul(out.transpose(0, 1), a, b)


def test_a_matrix_is_shared_by_a_batch(device):
    a, b = random_fp8(3, 20, 256, device=device), random_fp8(3, 144, 256, device=device, block=TILES, seed=1)
    expanded = ng.FP8Tensor(b.data[:1].expand(3, -1, -1), b.scales[:1].expand(3, -1, -1), TILES)
    for first, second in ((a, b[0]), (a[0], b), (a, expanded)):
        assert_matmul(ng.matmul(first, second), first, second)


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_accumulating(device, rows, dtype):
    a, b = random_fp8(rows, 512, device=device), random_fp8(144, 512, device=device, seed=1)
    before = randn(rows, 144, device=device, dtype=dtype)
    for out in (before.clone(), before.T.contiguous().T):
        assert ng.matmul(a, b, accumulate=True, out=out) is out
        assert_matmul(out, a, b, residual=before)


@pytest.mark.parametrize("rows", [1, 16, 200])
def test_long_sums_are_promoted(device, rows):
    """The tensor cores' own accumulator would stop growing long before the end."""
    a, b = constant_fp8(rows, 131072, device=device, value=1.125), constant_fp8(128, 131072, device=device, block=TILES)
    assert (ng.matmul(a, b, out_dtype=torch.float32) == 1.125 * 131072).all()


@pytest.mark.parametrize("rows", [3, 40, 200])
def test_what_is_not_finite_comes_out_so_and_spoils_nothing_else(device, rows):
    a, b = constant_fp8(rows, 256, device=device), constant_fp8(256, 256, device=device, block=TILES)
    a.data[0, 7], a.scales[1, 1], b.data[5, 200] = torch.nan, torch.inf, torch.nan
    expected = torch.ones(rows, 256, dtype=torch.bool)
    expected[:2], expected[:, 5] = False, False
    assert torch.equal(ng.matmul(a, b).isfinite().cpu(), expected)


@pytest.mark.parametrize(("rows", "n", "k"), [(0, 16, 128), (4, 0, 128), (4, 16, 0)])
def test_nothing(device, rows, n, k):
    a, b = random_fp8(rows, k, device=device), random_fp8(3, n, k, device=device, block=TILES)
    zeros = torch.zeros(rows, n, dtype=BF16, device=device)
    assert torch.equal(ng.matmul(a, b[0]), zeros)
    assert torch.equal(ng.matmul(a, b[0], accumulate=True, out=zeros + 1), zeros + 1)
    assert torch.equal(ng.grouped_matmul(a, b, [rows, 0, 0]), zeros)


@pytest.mark.parametrize("kind", [list, torch.int32, torch.int64])
@pytest.mark.parametrize("counts", [[5, 3, 0], [0, 300, 1, 129, 0, 64], [1] * 200, [9], [900, 1100]], ids=len)
def test_groups(device, counts, kind):
    a, b = random_fp8(sum(counts), 300, device=device), random_fp8(len(counts), 144, 300, device=device, block=TILES)
    splits = counts if kind is list else torch.tensor(counts, dtype=kind, device=device)
    for grouped_matmul in (ng.grouped_matmul, ng.reference.grouped_matmul):
        assert_grouped(grouped_matmul(a, b, splits), a, b, counts)


@pytest.mark.parametrize(
    ("given", "used"),
    [([0, 0, 0], [0, 0, 0]), ([4, 0, 7], [4, 0, 7]), ([-5, 30, 30], [0, 30, 10]), ([2**40, 2**31 - 1, 1], [40, 0, 0])],
)
def test_device_splits_are_bounded_and_the_rest_is_zero(device, given, used):
    a, b = random_fp8(40, 128, device=device), random_fp8(3, 128, 128, device=device, block=TILES)
    a.data[sum(used) :] = torch.nan
    around = torch.full((42, 128), torch.nan, dtype=BF16, device=device)
    assert_grouped(ng.grouped_matmul(a, b, torch.tensor(given, device=device), out=around[1:-1]), a, b, used)
    assert around[[0, -1]].isnan().all()


@pytest.mark.parametrize("zero_unused", [True, False])
def test_a_capacity_below_the_tile_height(device, zero_unused):
    a, b = constant_fp8(4, 8, 128, device=device), constant_fp8(4, 128, 128, device=device, block=TILES)
    b.data.copy_(torch.arange(1.0, 5)[:, None, None])
    around, real = (
        torch.full((6, 8, 128), -1, dtype=BF16, device=device),
        torch.arange(8) < torch.tensor([[8], [0], [1], [5]]),
    )
    a.data.view(torch.uint8)[~real] = 0x7F
    y = ng.grouped_matmul(a, b, torch.tensor([99, -1, 1, 5], device=device), zero_unused=zero_unused, out=around[1:-1])
    expected = torch.where(real, 128.0 * torch.arange(1, 5)[:, None], 0 if zero_unused else -1)
    assert (y.cpu() == expected[..., None]).all() and (around[[0, -1]] == -1).all()


def _operands(*shapes, device="cpu"):
    return [random_fp8(*shape, device=device) for shape in shapes]


def _on_meta(t):
    return ng.FP8Tensor(t.data.to("meta"), t.scales.to("meta"), t.block)


A, B, EXPERTS = _operands((4, 128), (8, 128), (2, 8, 128))


@pytest.mark.parametrize("module", [ng, ng.reference], ids=["ours", "reference"])
@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((torch.ones(4, 128), B), {}, TypeError, "a is a Tensor"),
        ((A, None), {}, TypeError, "b is a NoneType"),
        ((A, *_operands((8, 256))), {}, ValueError, "last sizes must be the same"),
        ((EXPERTS, *_operands((3, 8, 128))), {}, ValueError, "equally long"),
        ((*_operands((2, 2, 4, 128)), B), {}, ValueError, "a matrix or a batch"),
        ((A, _on_meta(B)), {}, ValueError, "a is on cpu; it must be on meta"),
        ((A, B), {"out_dtype": E4M3}, ValueError, "dtype is torch.float8_e4m3fn"),
        ((A, B), {"accumulate": True}, ValueError, "with an `out` to add to"),
        ((A, B), {"out": torch.ones(8, 4)}, ValueError, r"out is \(8, 4\)"),
        ((A, B), {"out": torch.ones(4, 8), "out_dtype": BF16}, ValueError, "of torch.float32"),
        ((A, B), {"out": torch.ones(4, 8, requires_grad=True)}, ValueError, "requires a gradient"),
        ((A, B), {"out": torch.ones(8).expand(4, 8)}, ValueError, "must not be expanded"),
        ((A, B, [4]), {}, ValueError, r"must be \[groups, out, in\]"),
        ((A, EXPERTS, [4]), {}, ValueError, "each of the 2 groups"),
        ((A, EXPERTS, [5, -1]), {}, ValueError, "must be 0 or more"),
        ((A, EXPERTS, [1, 1]), {}, ValueError, "splits sums to 2"),
        ((A, EXPERTS, [2.0, 2.0]), {}, TypeError, "list of integers"),
        ((EXPERTS, EXPERTS, [9, 0]), {}, ValueError, "capacity of 8"),
        ((A, EXPERTS, torch.ones(2)), {}, ValueError, "of torch.float32"),
        ((A, EXPERTS, torch.ones(3).int()), {}, ValueError, r"splits is \(3,\)"),
        ((*_operands((3, 4, 128)), EXPERTS, [1, 1]), {}, ValueError, r"\[2, capacity, in\]"),
        ((A, EXPERTS, [2, 2]), {"zero_unused": "no"}, ValueError, "zero_unused is 'no'"),
    ],
)
def test_bad_input(module, arguments, options, error, message):
    with pytest.raises(error, match=message):
        (module.matmul if len(arguments) == 2 else module.grouped_matmul)(*arguments, **options)
