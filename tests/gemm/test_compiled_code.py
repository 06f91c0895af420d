"""The kernels that real layers get compile, fit the card, use the intended instruction and do not spill."""

import pytest
import torch

pytest.importorskip("triton")

from compile_only import (
    CARDS,
    assert_independent_warpgroups,
    assert_overlapping_wgmmas,
    compile_only,
    sass,
    spilled_bytes,
)

import narrowgauge as ng
from narrowgauge.gemm import config, cuda, launches
from narrowgauge.gemm.epilogue import Epilogue
from narrowgauge.gemm.settings import ManyRows

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMATS = {
    "int4": (4, 128, False, BF16, BF16),
    "int8": (8, None, False, BF16, BF16),
    "int4-g32-zeros": (4, 32, True, FP16, FP16),
    "int8-zeros": (8, None, True, BF16, BF16),
    "int8-g64-mixed": (8, 64, True, BF16, FP32),
}


def blank_weight(n, k, name):
    """Never read, so it need not be filled."""
    bits, group_size, zeros, _, scales = FORMATS[name]
    form = ng.formats.int_format.IntFormat(bits, group_size, n, k, k, small_scales=True)
    strips = -(-n // 16)
    codes = torch.empty(strips, -(-k * bits // 256) * 128, dtype=torch.int32)
    groups = torch.empty(strips, 16 * form.groups, dtype=scales)
    return ng.IntWeight(ng.formats.int_format.Planes(codes, groups, groups.byte() if zeros else None), form, None)


def compile_linear(capability, rows, n, k, name, full=False, dtype=None):
    w, x = blank_weight(n, k, name), torch.empty(rows, k, dtype=FORMATS[name][3])
    bias, residual = (x.new_empty(n), x.new_empty(rows, n)) if full else (None, None)
    epilogue = Epilogue("gelu", post="relu") if full else Epilogue()
    with compile_only(capability) as kernels:
        cuda.Plan(x, w, bias, residual, None, epilogue, dtype or x.dtype)(x, w, bias, residual, None)
    card = CARDS[capability]
    settings = config.choose(config.bucket(rows), launches.describe(w, x.dtype, card)[1], card)
    (kernel,) = kernels
    static_bytes = 1024 if isinstance(settings, ManyRows) else 0
    assert (kernel.shared_bytes + static_bytes + config.RESERVED_BYTES) * settings.residents <= card.shared_bytes
    return kernel


@pytest.mark.parametrize(
    ("name", "full"), [("int4", False), ("int8", True), ("int4-g32-zeros", False), ("int8-g64-mixed", False)]
)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (1, 4096, 14336),
        (1, 28672, 4096),
        (16, 6144, 4096),
        (16, 4096, 14336),
        (64, 4096, 4096),
        (64, 28672, 4096),
        (256, 4096, 14336),
        (4096, 6144, 4096),
    ],
)
def test_hopper(rows, n, k, name, full):
    kernel = compile_linear(90, rows, n, k, name, full)
    code = sass(kernel)
    assert spilled_bytes(kernel) == 0
    if kernel.compiled.name == "few_rows":
        assert "HMMA.16816" in code
        assert "LDGSTS.E.BYPASS.128" in code
    else:
        assert_overlapping_wgmmas(code)
        assert_independent_warpgroups(code)
        assert "STG.E.U16" not in code, "the epilogue's stores are not vectorised"


@pytest.mark.parametrize(
    ("rows", "n", "k", "name", "dtype"),
    [(2048, 28672, 4096, "int4", FP32), (64, 28672, 4096, "int4", FP32), (32, 2048, 14336, "int8-zeros", BF16)],
)
def test_the_tightest_fits(rows, n, k, name, dtype):
    assert spilled_bytes(compile_linear(90, rows, n, k, name, dtype=dtype)) == 0


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
@pytest.mark.parametrize(("rows", "name"), [(1, "int4"), (40, "int8-g64-mixed")])
def test_few_rows_is_portable(capability, rows, name):
    ptx = compile_linear(capability, rows, 4096, 4096, name, full=True).compiled.asm["ptx"]
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert ("griddepcontrol" in ptx) == (capability >= 90)


@pytest.mark.parametrize("capability", CARDS)
def test_dequantising_is_portable(capability):
    with compile_only(capability) as kernels:
        cuda.dequantize(blank_weight(4096, 4096, "int4"), BF16)
    assert [spilled_bytes(kernel) for kernel in kernels] == [0]


@pytest.mark.parametrize(("rows", "name"), [(4096, "int4"), (100, "int8-g64-mixed")])
def test_input_gradient(rows, name):
    with compile_only(90) as kernels:
        cuda.input_gradient(torch.empty(rows, 4096, dtype=BF16), blank_weight(4096, 4096, name))
    (kernel,) = kernels
    assert spilled_bytes(kernel) == 0
    assert kernel.shared_bytes + config.RESERVED_BYTES <= CARDS[90].shared_bytes
    assert_overlapping_wgmmas(sass(kernel))
