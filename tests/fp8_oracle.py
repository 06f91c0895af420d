"""Random FP8 operands with their float64 values, and the error that a product of them may have."""

import math

import torch
from linear_oracle import assert_finished

import narrowgauge as ng

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
ROWS, TILES = (1, 128), (128, 128)
FP32_SUMS = 2**-18
FP8_SUMS = 2**-9  # the tensor cores cut each of a block's 128 terms to 14 bits of the largest


def values_of(tensor):
    rows, columns = (
        torch.arange(size, device=tensor.device) // (step or max(size, 1))
        for size, step in zip(tensor.shape[-2:], tensor.block, strict=True)
    )
    scales = tensor.scales.view(E8M0) if tensor.scales.dtype == torch.uint8 else tensor.scales
    return tensor.data.double() * scales.float().double()[..., rows, :][..., columns]


def random_fp8(*shape, device, block=ROWS, dtype=E4M3, scales=torch.float32, seed=0):
    """Scales differ by up to 16 times. Rows are padded with NaN to a multiple of 16 bytes."""
    draw = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    padded = torch.full((*shape[:-1], shape[-1] + -shape[-1] % 16), torch.nan, dtype=dtype, device=device)
    data = padded[..., : shape[-1]].copy_(16 * torch.randn(shape, **draw))
    blocks = [1 if step is None else -(-size // step) for size, step in zip(shape[-2:], block, strict=True)]
    sizes = torch.exp2(4 * torch.rand(*shape[:-2], *blocks, **draw) - 7) / math.sqrt(math.sqrt(max(shape[-1], 1)))
    return ng.FP8Tensor(data, sizes.to(scales), block)


def with_dense_scales(tensor):
    """In the layout that the quantiser gives them, padded with NaN."""
    *leading, rows, blocks = tensor.scales.shape
    padded = tensor.scales.new_full((*leading, blocks, rows + -rows % 4), torch.nan)
    return ng.FP8Tensor(tensor.data, padded.mT[..., :rows, :].copy_(tensor.scales), tensor.block)


def constant_fp8(*shape, device, value=1.0, block=ROWS):
    like = random_fp8(*shape[:-2], 1, 1, device=device, block=block)
    blocks = [-(-size // step) for size, step in zip(shape[-2:], block, strict=True)]
    return ng.FP8Tensor(like.data.new_full(shape, value), like.scales.new_ones(*shape[:-2], *blocks), block)


def assert_matmul(y, a, b, bias=None, **options):
    """`a` may be 16-bit."""
    narrow = isinstance(a, ng.FP8Tensor)
    error = FP8_SUMS if narrow and y.is_cuda else FP32_SUMS * (8 if y.is_cuda else 1)
    assert_finished(y, values_of(a) if narrow else a.detach().double(), values_of(b), error, bias, **options)


def assert_grouped(y, a, b, counts):
    rows, weights, start, unused = values_of(a), values_of(b), 0, torch.ones(a.shape[:-1], dtype=torch.bool)
    for group, count in enumerate(counts):
        own = slice(start, start + count) if rows.ndim == 2 else (group, slice(count))
        assert_finished(y[own], rows[own], weights[group], FP8_SUMS if y.is_cuda else FP32_SUMS)
        unused[own], start = False, start + count
    assert (y[unused] == 0).all()


def same_bits(first, second):
    return first.shape == second.shape and torch.equal(
        *(t.view({1: torch.uint8, 4: torch.int32}[t.itemsize]) for t in (first, second))
    )
