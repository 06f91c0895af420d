import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from weight_cases import assert_product, cases, make_case

import narrowgauge as ng
from narrowgauge.formats import cpu_layout
from narrowgauge.gemm import cpu, dispatch, slabs
from narrowgauge.gemm.epilogue import Epilogue

PACKED_FORMATS = [(8, None), (4, 32), (4, 64), (4, 128), (4, None)]


def product(x, case, bias=None, residual=None, dtype=None):
    return dispatch.run(x, case.weight(), bias, residual, None, Epilogue(), "auto", dtype or x.dtype)


def inputs(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    cases(experts=False),
    st.sampled_from([(), (0,), (1,), (5,), (2, 3), (70,)]),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_format_and_shape(case, leading, dtype):
    x = inputs(*leading, case.codes.shape[1], dtype=dtype)
    y = product(x, case)
    assert y.dtype == dtype
    assert_product(y, x, case.values())


@pytest.mark.parametrize(("bits", "group_size"), PACKED_FORMATS)
def test_sizes_on_and_off_the_packed_grid(bits, group_size):
    for rows in (1, 3, 16, 32, 48, 64, 72, 96, 192):
        for width in (8, 16, 24, 32, 100, 128, 160, 384):
            case, x = make_case((rows, width), bits, group_size), inputs(7, width)
            assert_product(product(x, case), x, case.values())


@pytest.mark.parametrize(("bits", "group_size"), PACKED_FORMATS)
def test_packed_product_serves_any_view_of_x(bits, group_size, monkeypatch):
    if bits == 8 or torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        monkeypatch.setattr(cpu, "_decoded_product", None)
    case = make_case((192, 128), bits, group_size)
    for x in (
        inputs(4, 128),
        inputs(513)[1:].view(4, 128),
        inputs(520)[8:].view(4, 128),
        inputs(4, 129)[:, :128],
        inputs(1, 129)[:, :128],
        inputs(128, 4).T,
        inputs(1, 128).expand(3, 128),
        inputs(2, 256)[:, ::2],
    ):
        assert_product(product(x, case), x, case.values())


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 64)])
def test_the_product_is_not_rounded_before_the_epilogue(bits, group_size):
    case, x = make_case((64, 128), bits, group_size), inputs(1, 128)
    # What is left after this is exactly what an early rounding would lose.
    cancelling = -(x.double() @ case.values().T).bfloat16()
    assert_product(product(x, case, bias=cancelling[0]), x, case.values(), cancelling)
    assert_product(product(x, case, residual=cancelling), x, case.values(), cancelling)
    wide = product(x, case, dtype=torch.float32)
    assert wide.dtype == torch.float32
    assert_product(wide, x, case.values())
    with torch.autocast("cpu"):
        assert torch.equal(product(x, case, dtype=torch.float32), wide)


@pytest.mark.parametrize("rows", [192, 201])
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 32), (4, 64)])
def test_several_slabs(rows, bits, group_size, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", 1)
    case, x = make_case((rows, 100), bits, group_size, symmetric=False), inputs(3, 100)
    assert_product(product(x, case), x, case.values())


@pytest.mark.skipif(not slabs._has_onednn(), reason="needs oneDNN on x86")
def test_onednn_meets_few_heights_and_can_be_turned_off(monkeypatch):
    heights, real = set(), torch.ops.mkldnn._linear_pointwise.default
    monkeypatch.setattr(
        torch.ops.mkldnn._linear_pointwise, "default", lambda x, *rest: heights.add(len(x)) or real(x, *rest)
    )
    case = make_case((8, 16), 8, None)
    for rows in range(257, 513):
        x = inputs(rows, 16)
        assert_product(product(x, case), x, case.values())
    assert heights == set(range(288, 513, 32))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x = inputs(100, 16)
    assert_product(product(x, case), x, case.values())
    assert min(heights) == 288


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (4, 64)])
def test_non_finite_input_spoils_only_its_row(value, bits, group_size):
    case, x = make_case((64, 128), bits, group_size), inputs(3, 128)
    x[1, 5] = value
    y = product(x, case)
    assert not y[1].isfinite().any()
    assert_product(y[::2], x[::2], case.values())


def test_the_reference_ignores_autocast(device):
    weight, x = make_case((64, 128)).weight().to(device), inputs(2, 128, dtype=torch.float16).to(device)
    expected = ng.reference.linear(x, weight, activation="gelu")
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(ng.reference.linear(x, weight, activation="gelu"), expected)


def test_torch_func_gradients_raise():
    weight = make_case((64, 128)).weight()
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: ng.linear(x, weight).sum())(inputs(2, 128))


@pytest.mark.parametrize("linear", [ng.linear, ng.reference.linear])
def test_meta_device(linear):
    weight = make_case((64, 128)).weight().to("meta")
    y = linear(inputs(2, 128).to("meta"), weight)
    assert (y.shape, y.device.type) == ((2, 64), "meta")


def test_the_tile_suits_the_instruction_set():
    assert cpu_layout.kernel_tile_rows() == {"AVX2": 32, "AVX512": 64}.get(torch.backends.cpu.get_cpu_capability())


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_under_older_instruction_sets(capability):
    older = {"AVX512": ("default", "avx2"), "AVX2": ("default",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    if capability not in older:
        pytest.skip("not older than the one in use")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not older"]
    result = subprocess.run(
        command, env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
