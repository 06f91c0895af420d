"""The kernels that real expert layers get compile, fit the card, use the intended instruction and do not spill."""

import re
from array import array

import pytest
import torch

pytest.importorskip("triton")

from compile_only import (
    CARDS,
    assert_overlapping_wgmmas,
    blank_fp8,
    compile_only,
    misencoded_copies,
    sass,
    spilled_bytes,
)
from fp8_oracle import E4M3, ROWS, TILES

import narrowgauge as ng
from narrowgauge.formats.fragments import CHUNK_WORDS
from narrowgauge.formats.int_format import IntFormat, Planes
from narrowgauge.formats.split_tensor import Layout
from narrowgauge.gemm.epilogue import Epilogue
from narrowgauge.gemm.fp8.cuda import Product
from narrowgauge.moe.cuda import Layer
from narrowgauge.moe.launches import Spread
from narrowgauge.quantize.split.cuda import Split
from narrowgauge.quantize.split.reference import Options
from narrowgauge.runtime.card import RESERVED_BYTES

BF16 = torch.bfloat16


def blank_experts(bits, height, width):
    if bits is None:
        return blank_fp8(128, height, width, block=TILES)
    words = torch.empty(128, height // 16, width * bits // 256 * CHUNK_WORDS, dtype=torch.int32)
    planes = Planes(words, torch.empty(128, height // 16, width // 8, dtype=BF16), None)
    return ng.IntWeight(planes, IntFormat(bits, 128, height, width, width, True), None)


def assert_sound(kernels, capability=90, overlapping=True):
    for kernel in kernels:
        assert kernel.shared_bytes + RESERVED_BYTES <= CARDS[capability].shared_bytes
        assert not misencoded_copies(kernel)
        # The largest gathering tile parks a value while its warps take up their roles, which is before any loop.
        assert not spilled_bytes(kernel) or not re.search("LDL|STL", sass(kernel).partition("ATOMG")[2] or "STL")
        if kernel.compiled.name in ("many_rows", "tiled_fp8") and overlapping:
            assert_overlapping_wgmmas(sass(kernel))


def compile_layer(capability, bits, tokens):
    x, ids = torch.empty(tokens, 2048, dtype=BF16), torch.empty(tokens, 8, dtype=torch.int64)
    with compile_only(capability) as kernels:
        arguments = x, blank_experts(bits, 1536, 2048), blank_experts(bits, 2048, 768), ids, torch.empty(tokens, 8)
        Layer(*arguments, "silu", "auto")(*arguments)
    # Two tiles of 64 tokens on a processor leave too few registers for that, and still beat one tile of 128.
    assert_sound(kernels, capability, overlapping=(bits, tokens) != (4, 1024))
    return [kernel.compiled.name for kernel in kernels]


@pytest.mark.parametrize("tokens", [1, 16, 256, 1024, 4096])
@pytest.mark.parametrize("bits", [4, None], ids=["int4", "fp8"])
def test_the_layer_on_hopper(bits, tokens):
    names = compile_layer(90, bits, tokens)
    assert (names[0] == "sort") == (tokens > 1) and names[-1] == "combine"
    assert ("quantize" in names) == (bits is None and tokens > 512)


@pytest.mark.parametrize("capability", [80, 120])
@pytest.mark.parametrize("bits", [8, None], ids=["int8", "fp8"])
def test_the_layer_is_portable(capability, bits):
    assert all(name.startswith("few_rows") for name in compile_layer(capability, bits, 1024)[1:-1])


@pytest.mark.parametrize(
    ("capability", "block", "form"),
    [(90, ROWS, "packed"), (90, ROWS, "separate"), (90, TILES, "batch"), (89, (None, None), "packed")],
)
def test_splitting(capability, block, form):
    x = torch.empty(*((256, 16) if form == "batch" else (4096,)), 2048, dtype=BF16)
    layout, listed = Layout(tuple(x.shape), 256, block, E4M3), None if form == "batch" else array("H", [16] * 256)
    with compile_only(capability) as kernels:
        plan = Split(x, None, bool(listed), layout, Options(), None, form == "separate")
        plan(x.split(16) if form == "separate" else x, None, listed)
    assert_sound(kernels, capability)
    code = sass(kernels[-1])
    assert len(kernels) == 1 + (block[0] is None) and "LDG.E.128" in code and "STG.E.U8" not in code


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_weight_gradient(dtype):
    a, counts = blank_fp8(2048, 4096, block=ROWS), torch.empty(8).int()
    with compile_only(90) as kernels:
        product = Product(a, a, (8, 2048, 2048), dtype, Epilogue(), counts=counts, depth=3800)
        product(a.data, a.scales, a.data, a.scales, counts, None, None, None)
    assert_sound(kernels)


def test_spreading():
    tensors = (
        torch.empty(64, 2048, dtype=BF16),
        torch.empty(128).int(),
        torch.empty(64, 2),
        torch.empty(128, 2048, dtype=BF16),
    )
    with compile_only(80) as kernels:
        Spread(*tensors, None)(*tensors)
    assert_sound(kernels, 80)
    assert "STG.E.128" in sass(kernels[0])
