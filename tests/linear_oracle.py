"""Random operands for `linear`, and its result as a float64 formula that shares no code with the library."""

import itertools
import math

import torch

import narrowgauge as ng

ACTIVATIONS = {
    None: lambda z: z,
    "identity": lambda z: z,
    "relu": lambda z: z.clamp(min=0),
    "silu": lambda z: z / (1 + torch.exp(-z)),
    "gelu": lambda z: z * (1 + torch.erf(z / math.sqrt(2))) / 2,
    "gelu_tanh": lambda z: z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
}


def random_weight(n, k, device, bits=4, group_size=128, zeros=False, dtype=torch.bfloat16, act_order=False, seed=0):
    """A weight with scales of both signs, and its values in float64."""
    generator = torch.Generator(device).manual_seed(seed)
    draw = {"generator": generator, "device": device}
    group = torch.arange(k, device=device) // (group_size or k)
    shape = (n, int(group[-1]) + 1)
    if act_order:
        group = group[torch.randperm(k, **draw)]
    codes = torch.randint(1 << bits, (n, k), dtype=torch.uint8, **draw)
    sizes = (0.5 + torch.rand(shape, **draw)) * 3 / (1 << bits) / math.sqrt(k)
    scales = (sizes * (2 * torch.randint(2, shape, **draw) - 1)).to(dtype)
    points = torch.randint(1 << bits, shape, dtype=torch.uint8, **draw) if zeros else None
    dense = (codes.double() - (points.double()[:, group] if zeros else 1 << bits - 1)) * scales.double()[:, group]
    return ng.IntWeight.from_codes(codes, scales, points, bits, group_size, group if act_order else None), dense


def constant_weight(n, k, device, value=1.0):
    codes = torch.full((n, k), 9, dtype=torch.uint8, device=device)
    return ng.IntWeight.from_codes(codes, torch.full((n, -(-k // 128)), value, dtype=torch.bfloat16, device=device))


def randn(*shape, device, dtype=torch.bfloat16, seed=1):
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).to(dtype)


def finish(z, bias=None, activation=None, gated=False, residual=None, combine="add", post=None):
    if bias is not None:
        z = z + bias.double()
    half = z.shape[-1] // 2
    y = ACTIVATIONS[activation](z[..., :half]) * z[..., half:] if gated else ACTIVATIONS[activation](z)
    if residual is not None:
        y = y + residual.double() if combine == "add" else y * residual.double()
    return ACTIVATIONS[post](y)


def assert_product(y, x, dense, bias=None, **options):
    """Each element may differ by its own rounding, and by what rounding the weight to x's dtype does to it."""
    assert y.dtype == x.dtype
    # Independent relative errors of at most eps / 2 in the terms: this is seven standard deviations of their sum.
    assert_finished(y, x.double(), dense, 1.5 * max(torch.finfo(x.dtype).eps, 2**-19), bias, **options)


def assert_finished(y, x, dense, error, bias=None, **options):
    """The product may be off by `error` times the norm of its terms."""
    info, z = torch.finfo(y.dtype), x @ dense.mT
    expected = finish(z, bias, **options)
    assert y.shape == expected.shape
    slack = error * (x.square() @ dense.square().mT).sqrt()
    first_half = torch.arange(z.shape[-1], device=z.device) < z.shape[-1] // 2
    moved = torch.zeros_like(expected)
    for first, second in itertools.product((-1, 1), repeat=2):
        other = finish(z + slack * torch.where(first_half, first, second), bias, **options)
        moved = moved.maximum((other - expected).abs())
    allowed = moved + info.eps * (expected.abs() + info.tiny) + 2e-6
    wrong = ~((y.double() - expected).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}"
