"""The kernels between a decoder's products compile for each card, and do not spill."""

import pytest
import torch

pytest.importorskip("triton")

from compile_only import CARDS, blank_fp8, compile_only, misencoded_copies, spilled_bytes

import narrowgauge as ng
from narrowgauge.decoder.norm_launches import ChooseExperts, Normalize, NormalizeHeads
from narrowgauge.decoder.sampler import Sampler, Sampling
from narrowgauge.decoder.sampler_launches import Choose
from narrowgauge.gemm.cuda import Plan
from narrowgauge.gemm.epilogue import Epilogue
from narrowgauge.gemm.fp8.cuda import Product
from narrowgauge.runtime.card import RESERVED_BYTES


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_norms_routers_and_the_sampler(capability):
    x, gains, heads, logits = blank(2, 5376), blank(5376), blank(2, 36, 128), blank(8, 151936)
    sampler = Sampler(8, 151936, torch.zeros(8, dtype=torch.long))
    sampler.sampling = Sampling(draws=True, top_k=5, top_p=0.5)
    with compile_only(capability) as kernels:
        for tensors in ((x, gains, x, gains, None), (x, None, None, gains, blank(128, 5376))):
            Normalize(*tensors, (1e-6, 1.0), (1e-6, 1.0))(*tensors)
        NormalizeHeads(heads, gains, gains, (1e-6, 0.0), 32)(heads, gains, gains)
        for experts in (6, 128):
            ChooseExperts(blank(2, experts), 2, True)(blank(2, experts))
        for rows in (logits[:1], logits):
            Choose(sampler, rows)(sampler, rows)
    assert len(kernels) == 5 + 2 * 15 and not any(map(spilled_bytes, set(kernels)))


@pytest.mark.parametrize(
    ("capability", "bits", "rows", "height"), [(90, 4, 1, 6144), (90, 4, 4, 28672), (90, 8, 4, 6144), (89, 4, 2, 6144)]
)
def test_a_folded_norm(capability, bits, rows, height):
    x, size = blank(rows, 4096), 128 if bits == 4 else None
    with compile_only(capability) as kernels:
        scales = blank(height, 32 if size else 1)
        weight = ng.IntWeight.from_codes(torch.zeros(height, 4096, dtype=torch.uint8), scales, None, bits, size)
        Plan(x, weight, None, None, None, Epilogue("silu", True), x.dtype, 1e-6)(x, weight, None, None, None, x[0])
    (kernel,) = kernels
    assert not spilled_bytes(kernel) and not misencoded_copies(kernel)
    assert kernel.shared_bytes + RESERVED_BYTES <= CARDS[capability].shared_bytes


@pytest.mark.parametrize(("rows", "height"), [(1, 6144), (4, 28672)])
def test_a_norm_folded_into_an_fp8_product(rows, height):
    x, weight = blank(rows, 4096), blank_fp8(height, 4096, block=(128, 128))
    with compile_only(90) as kernels:
        product = Product(x, weight, (rows, height), x.dtype, Epilogue(), flat=True, eps=1e-6)
        product(x, x[0], weight.data, weight.scales, None, None, None, None)
    assert not spilled_bytes(kernels[0]) and not misencoded_copies(kernels[0])
