import pytest
import torch
import torch.nn.functional as F

import narrowgauge as ng
from narrowgauge.quantize import weights

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
schemes = pytest.mark.parametrize(
    "scheme",
    [
        {"bits": bits, "group_size": group_size, "symmetric": symmetric}
        for bits, group_size in [(4, 32), (4, 128), (4, None), (8, 64), (8, None)]
        for symmetric in (True, False)
    ],
    ids=lambda scheme: "-".join(map(str, scheme.values())),
)


def heavy_tailed(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(0.5).exp()


def grouped(values, size):
    size = size or values.shape[-1]
    return F.pad(values.cpu().double(), (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))


def round_to_nearest_errors(weight, bits, group_size, symmetric):
    """Each group's squared error under each of the usual rules, with scales in the weight's dtype."""
    groups, top = grouped(weight, group_size), 2**bits - 1
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    steps = [high.maximum(-low) / d for d in (top // 2, top / 2, top // 2 + 1)] if symmetric else [(high - low) / top]
    errors = []
    for step in steps:
        scale = step.to(weight.dtype).double()
        zero = 2 ** (bits - 1) if symmetric else (-low / scale).round().clamp(0, top)
        errors.append(((((groups / scale).round() + zero).clamp(0, top) - zero) * scale - groups).square().sum(-1))
    return torch.stack(errors)


@schemes
@pytest.mark.parametrize("dtype", DTYPES)
def test_error_is_no_worse_than_round_to_nearest(device, scheme, dtype):
    weight = heavy_tailed(200, 300).to(device, dtype)
    result = ng.quantize_weight(weight, **scheme)
    assert (result.shape, result.device, result.dtype) == (weight.shape, weight.device, dtype)
    assert (result.bits, result.group_size, result.symmetric) == tuple(scheme.values())
    ours = grouped(result.dequantize().double() - weight.double(), scheme["group_size"]).square().sum(-1)
    theirs = round_to_nearest_errors(weight, **scheme)
    if (scheme["bits"], scheme["group_size"]) == (8, None):  # the rows share one allowance
        assert ours.sum() <= theirs.sum((1, 2)).min()
    else:
        assert (ours <= theirs.amin(0) * 1.001).all()  # the search adds in fp32
        assert ours.sum() < theirs.amin(0).sum()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 500])
def test_int8_rows_of_any_size_stay_within_their_shared_allowance(device, rows, symmetric):
    weight = heavy_tailed(rows, 2000) * torch.logspace(0, -3, rows)[:, None]
    weight[:, 7] /= 8
    weight[0, 7] = 30
    weight = weight.to(device, torch.bfloat16)
    decoded = ng.quantize_weight(weight, bits=8, group_size=None, symmetric=symmetric).dequantize()
    theirs = round_to_nearest_errors(weight, 8, None, symmetric).sum((1, 2)).min()
    assert (decoded.double() - weight.double()).square().sum().item() <= theirs * 1.001


def test_an_int8_column_that_holds_an_outlier_gets_the_least_error(device):
    weight = torch.randn(2000, 1024, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    weight[0, 5] = 30
    errors = (ng.quantize_weight(weight, bits=8, group_size=None).dequantize() - weight)[1:].square().mean(0)
    assert errors[5] < 0.6 * errors.median()


@schemes
def test_codes_are_nearest_under_the_stored_scale(device, scheme):
    weight = heavy_tailed(20, 256).to(device, torch.bfloat16)
    codes, scales, zeros = (None if t is None else t.cpu() for t in ng.quantize_weight(weight, **scheme).to_codes())
    zeros = 2 ** (scheme["bits"] - 1) if zeros is None else zeros[..., None]
    ideal = grouped(weight, scheme["group_size"]) / scales[..., None] + zeros
    assert (grouped(codes, scheme["group_size"]) - ideal.clamp(0, 2 ** scheme["bits"] - 1)).abs().max() <= 0.5


def test_a_negative_scale_gives_the_extra_level_to_the_positive_side(device):
    weight = torch.arange(-7.0, 9, device=device).repeat(1, 2)
    result = ng.quantize_weight(weight, group_size=32)
    assert result.to_codes().scales.tolist() == [[-1]]
    assert torch.equal(result.dequantize(), weight)


def test_a_large_column_gets_the_least_error(device):
    weight = torch.randn(4000, 32, generator=torch.Generator().manual_seed(0)).to(device)
    weight[:, 5] *= 2
    errors = (ng.quantize_weight(weight, group_size=32).dequantize() - weight).square().mean(0)
    assert errors[5] < 0.8 * errors.median()


@schemes
@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_and_constant_rows_are_exact(device, scheme, dtype):
    info = torch.finfo(dtype)
    constants = [0.0, 7.0, -0.3, info.max, info.min, info.smallest_normal, info.smallest_normal * info.eps]
    weight = torch.tensor(constants, dtype=dtype, device=device)[:, None].expand(-1, 130)
    result = ng.quantize_weight(weight, **scheme)
    scales = result.to_codes().scales
    assert (scales.isfinite() & (scales != 0)).all()
    assert torch.equal(result.dequantize(dtype), weight)


@schemes
@pytest.mark.parametrize("dtype", DTYPES)
def test_tiny_and_huge_weights(device, scheme, dtype):
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    peaks = torch.tensor([11 * least, 190 * least, info.smallest_normal, info.max / 3, info.max], dtype=torch.float64)
    weight = (torch.linspace(-1, 1, 32, dtype=torch.float64).repeat(4) * peaks[:, None]).to(dtype)
    decoded = ng.quantize_weight(weight.to(device), **scheme).dequantize(dtype).cpu()
    # Rounding errs by half a step at most, and the step itself is rounded up to a multiple of `least`.
    half_step = (peaks / (2 ** (scheme["bits"] - 1) - 1) + least) / 2
    assert ((decoded.double() - weight.double()).square().mean(1).sqrt() <= half_step).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (8, None)])
def test_experts_strides_and_slabs_change_nothing(device, bits, group_size, symmetric, monkeypatch):
    scheme = {"bits": bits, "group_size": group_size, "symmetric": symmetric}
    # Whole numbers, whose squares add to the same sum in any order.
    weight = heavy_tailed(3, 70, 9).mul(16).round().to(device).mT.requires_grad_()
    before = weight.detach().clone()
    apart = [ng.quantize_weight(w.contiguous(), **scheme).dequantize() for w in weight]
    monkeypatch.setattr(weights, "CPU_SLAB", 150)
    monkeypatch.setattr(weights, "GPU_SLAB", 150)
    together = ng.quantize_weight(weight, **scheme).dequantize()
    assert torch.equal(together, torch.stack(apart))
    assert not together.requires_grad
    assert torch.equal(weight, before)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_weights_are_refused(device, value):
    weight = torch.ones(40, 200, dtype=torch.bfloat16, device=device)
    weight[33, 199] = value
    with pytest.raises(ValueError, match="weight holds NaN or inf"):
        ng.quantize_weight(weight)


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.ones(8), {}, "weight has shape"),
        (torch.ones(0, 8), {}, "weight has shape"),
        (torch.ones(2, 8, dtype=torch.int8), {}, "weight has dtype"),
        (torch.ones(2, 8), {"bits": 2}, "bits is 2"),
        (torch.ones(2, 8), {"group_size": -1}, "group_size is -1"),
        (torch.ones(2, 8), {"symmetric": "no"}, "symmetric is 'no'"),
    ],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(ValueError, match=message):
        ng.quantize_weight(weight, **options)


@pytest.mark.cuda
def test_temporary_memory_is_bounded():
    weight = torch.randn(32768, 8192, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    ng.quantize_weight(weight)
    # A search over the whole weight at once would hold three fp32 copies of it: 12 bytes an element.
    assert torch.cuda.max_memory_allocated() - start < 6 * weight.numel()
