"""The FP8 kernels that real layers get compile, fit the card, use the intended instruction and do not spill."""

import re

import pytest
import torch

pytest.importorskip("triton")

from compile_only import (
    CARDS,
    assert_independent_warpgroups,
    assert_overlapping_wgmmas,
    blank_fp8,
    compile_only,
    misencoded_copies,
    sass,
    spilled_bytes,
)
from fp8_oracle import E4M3, E5M2, ROWS, TILES

from narrowgauge.device.upload import upload
from narrowgauge.gemm.epilogue import Epilogue
from narrowgauge.gemm.fp8.cuda import Product
from narrowgauge.quantize.fp8 import cuda as quantizer
from narrowgauge.runtime.card import RESERVED_BYTES

BF16 = torch.bfloat16


def compile_product(capability, rows, n, k, groups=0, wide=False, gated=False, block=TILES, dtype=BF16):
    a = torch.empty(rows, k, dtype=BF16) if wide else blank_fp8(rows, k, block=ROWS)
    b, counts = blank_fp8(*(groups,) * bool(groups), n, k, block=block), torch.empty(groups).int() if groups else None
    epilogue, bias = (Epilogue("silu", True), torch.empty(n, dtype=BF16)) if gated else (Epilogue(), None)
    with compile_only(capability) as kernels:
        product = Product(a, b, (rows, n >> gated), dtype, epilogue, counts=counts, bias=bias, flat=not groups)
        product(*((a, None) if wide else (a.data, a.scales)), b.data, b.scales, counts, bias, None, None)
    (kernel,) = kernels
    assert kernel.shared_bytes + RESERVED_BYTES <= CARDS[capability].shared_bytes
    assert not misencoded_copies(kernel)
    return kernel


@pytest.mark.parametrize(
    ("rows", "n", "k", "options"),
    [
        (1, 4096, 7168, {"wide": True, "gated": True}),
        (16, 2112, 7168, {}),
        (16, 24576, 1536, {"wide": True}),
        (128, 4096, 7168, {"gated": True}),
        (4096, 7168, 2048, {}),
        (4096, 4096, 4096, {"block": ROWS, "dtype": torch.float32}),
        (256, 512, 2048, {"groups": 32}),
        (32768, 512, 2048, {"groups": 32}),
    ],
)
def test_hopper(rows, n, k, options):
    kernel = compile_product(90, rows, n, k, **options)
    code = sass(kernel)
    assert spilled_bytes(kernel) == 0
    if kernel.compiled.name == "few_rows_fp8":
        assert "HMMA.16816" in code and "LDGSTS.E.BYPASS.128" in code
    else:
        assert_overlapping_wgmmas(code)
        assert_independent_warpgroups(code)
        assert "STG.E.U16" not in code, "the epilogue's stores are not vectorised"
        assert not re.search(r"SYNCS.EXCH.*\n.*\n.*BRA.U.ANY", code), "barriers are created lane by lane"
        maps = re.findall(r"\.param .*tiled_fp8_param_(\d+)\[128\]", kernel.compiled.asm["ptx"])
        assert maps == ["0", "5", "10", "15"], "device.tma finds its maps by these names"


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
@pytest.mark.parametrize("options", [{"wide": True}, {"groups": 4}], ids=["linear", "grouped"])
def test_few_rows_is_portable(capability, options):
    ptx = compile_product(capability, 40, 4096, 4096, **options).compiled.asm["ptx"]
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert ("griddepcontrol" in ptx) == (capability >= 90)
    assert ("e4m3x2" in ptx) == (capability >= 89)


@pytest.mark.parametrize(
    ("capability", "block", "dtype"), [(89, ROWS, E5M2), (90, ROWS, E4M3), (90, TILES, E4M3), (120, (1, None), E4M3)]
)
def test_the_small_kernels_are_portable(capability, block, dtype):
    x = torch.empty(4096, 16384, dtype=BF16)
    with compile_only(capability) as kernels:
        quantizer.plan(x, block, dtype, False, None)(x)
    assert spilled_bytes(kernels[0]) == 0 and "LDG.E.128" in sass(kernels[0])


def test_listed_splits_travel_as_arguments():
    with compile_only(80) as kernels:
        assert upload(range(129), 0).shape == (256,)
    assert len(kernels) == 2
