"""`quantize_fp8`: against a float64 formula, and the kernel against the PyTorch form."""

import pytest
import torch
from fp8_oracle import E4M3, E5M2, ROWS, TILES, same_bits, values_of
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_oracle import randn

import narrowgauge as ng

BF16 = torch.bfloat16
LARGEST = {E4M3: 448, E5M2: 57344}
BLOCKS = [ROWS, TILES, (1, None), (None, None), (128, None), (None, 128)]


def assert_quantized(q, x, power_of_two=False):
    """Each scale fits its block, and each code is the nearest."""
    rows, columns = (step or size for step, size in zip(q.block, x.shape[-2:], strict=True))
    largest = torch.stack([
        torch.stack([block.abs().amax((-2, -1)) for block in band.split(columns, -1)], -1)
        for band in x.double().split(rows, -2)
    ], -2)  # fmt: skip
    fitting = (largest / LARGEST[q.dtype]).clamp(min=2.0**-126)
    assert torch.equal(q.scales, (fitting.log2().ceil().exp2() if power_of_two else fitting).float())
    scales = values_of(ng.FP8Tensor(torch.ones(x.shape, device=x.device).to(q.dtype), q.scales, q.block))
    info = torch.finfo(q.dtype)
    half_step = (x.double() / scales).abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps / 2
    assert ((values_of(q) - x.double()).abs() <= half_step * scales * (1 + 2**-18)).all()


def assert_as_the_pytorch_form(q, x, **options):
    expected = ng.reference.quantize_fp8(x.cpu(), **options)
    assert same_bits(q.data.cpu(), expected.data) and same_bits(q.scales.cpu(), expected.scales)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize(
    ("source", "dtype", "power_of_two", "shape"),
    [
        (BF16, E4M3, False, (2, 200, 520)),
        (torch.float32, E5M2, True, (130, 259)),
        (torch.float16, E4M3, False, (3, 9000)),
    ],
)
def test_blocks(device, block, source, dtype, power_of_two, shape):
    x = randn(*shape, device=device, dtype=source) * randn(*shape[:-1], 1, device=device, dtype=source, seed=2).exp()
    options = {"block": block, "dtype": dtype, "power_of_two": power_of_two}
    q = ng.quantize_fp8(x, **options)
    assert (q.shape, q.dtype, q.block, q.scales.dtype) == (x.shape, dtype, block, torch.float32)
    assert_quantized(q, x, power_of_two)
    assert_as_the_pytorch_form(q, x, **options)
    assert_as_the_pytorch_form(ng.reference.quantize_fp8(x, **options), x, **options)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("source", [BF16, torch.float32])
def test_every_magnitude_has_the_same_bits(device, source, dtype, power_of_two):
    """From subnormals to the largest floats, with zeros of both signs, and with the ties that bf16 values make."""
    sizes = torch.linspace(-150, 125, 4000, device=device).exp2()[:, None]
    x = (randn(4000, 1024, device=device, dtype=torch.float32).clamp(-7, 7) * sizes).to(source)
    x[:, 5], x[:, 6] = 0.0, -0.0
    options = {"dtype": dtype, "power_of_two": power_of_two}
    q = ng.quantize_fp8(x, **options)
    assert_as_the_pytorch_form(q, x, **options)
    assert q.dequantize().isfinite().all()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(1, 140), st.integers(1, 300), st.permutations([0, 1, 2]), st.integers(0, 1))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_any_strides(device, batch, rows, columns, order, offset):
    shape = batch, rows, columns
    stored = randn(*(shape[axis] + offset for axis in order), device=device)[offset:, offset:, offset:]
    x = stored.permute([order.index(axis) for axis in range(3)])
    for source in (x, x.expand(2, -1, -1, -1)):
        assert_as_the_pytorch_form(ng.quantize_fp8(source), source)


def test_a_zero_block_has_zero_codes_and_a_finite_scale(device):
    x = torch.tensor([[0.0], [7.0]], dtype=BF16, device=device).repeat(1, 256)
    q = ng.quantize_fp8(x)
    assert q.scales.tolist() == [[2.0**-126] * 2, [2.0**-6] * 2]
    assert q.data.float().tolist() == [[0] * 256, [448] * 256]


@pytest.mark.parametrize("block", [ROWS, (1, None), TILES], ids=str)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_what_is_not_finite_spoils_its_block_alone(device, dtype, block):
    x = torch.full((3 * block[0], 128), 7.0, dtype=BF16, device=device)
    x[0, 3], x[block[0], 100] = torch.inf, torch.nan
    q = ng.quantize_fp8(x, block=block, dtype=dtype)
    assert q.dequantize()[: 2 * block[0]].isnan().all() and (q.dequantize()[2 * block[0] :] == 7).all()
    assert_as_the_pytorch_form(q, x, block=block, dtype=dtype)


def test_scales_are_rounded_up_before_the_codes_are_chosen(device):
    above = torch.tensor(448.0).nextafter(torch.tensor(449.0)).item()
    q = ng.quantize_fp8(torch.tensor([[320], [448], [above]], device=device).repeat(1, 128), power_of_two=True)
    assert q.scales.flatten().tolist() == [1, 1, 2]
    assert q.data[:, 0].float().tolist() == [320, 448, 224]


def test_rows_past_a_view_are_not_read(device):
    x = torch.full((4, 64, 256), torch.nan, dtype=BF16, device=device)
    x[:, :3, :200] = 7
    for block in (ROWS, TILES):
        q = ng.quantize_fp8(x[:, :3, :200], block=block)
        assert (q.scales == 2**-6).all() and (q.data.float() == 448).all()


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (0, 4, 200)])
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_nothing(device, shape, block):
    q = ng.quantize_fp8(torch.zeros(shape, device=device), block=block)
    assert ng.FP8Tensor(q.data, q.scales, block).dequantize().shape == shape


def test_scales_lie_as_a_product_reads_them(device):
    q = ng.quantize_fp8(randn(2, 5, 300, device=device))
    assert q.scales.stride() == (24, 1, 8) and q.data.stride() == (5 * 304, 304, 1)


@pytest.mark.parametrize("block", [(1, 300), [1, None], (1, 512)])
def test_a_size_that_spans_the_axis_means_all_of_it(block):
    assert ng.quantize_fp8(torch.ones(5, 300), block=block).block == (1, None)
    assert ng.quantize_fp8(torch.ones(5, 300), block=(5, 300)).block == (None, None)


@pytest.mark.cuda
def test_offsets_past_32_bits():
    x = torch.zeros(131080, 16384, dtype=BF16, device="cuda")
    x[-1] = 7
    q = ng.quantize_fp8(x)
    assert (q.scales[-1] == 2**-6).all() and (q.data[-1].float() == 448).all()
    assert not q.data[:-1].view(torch.int64).any()


@pytest.mark.parametrize("quantize", [ng.quantize_fp8, ng.reference.quantize_fp8])
@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([1.0], {}, TypeError, "x is a list"),
        (torch.ones(4), {}, ValueError, r"x has shape \(4,\)"),
        (torch.ones(4, 4).int(), {}, ValueError, "x has dtype torch.int32"),
        (torch.ones(1, 1).expand(1 << 29, 1), {}, ValueError, "at most 268435456 rows"),
        (torch.ones(4, 256), {"block": (1, 64)}, ValueError, r"block is \(1, 64\)"),
        (torch.ones(4, 256), {"block": 128}, ValueError, "block is 128"),
        (torch.ones(4, 256), {"block": (0, 128)}, ValueError, r"block is \(0, 128\)"),
        (torch.ones(4, 4), {"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
        (torch.ones(4, 4), {"power_of_two": "yes"}, ValueError, "power_of_two is 'yes'"),
    ],
)
def test_bad_input(quantize, x, options, error, message):
    with pytest.raises(error, match=message):
        quantize(x, **options)
