"""`linear` against the float64 formula, over formats, epilogues, shapes and strides."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from linear_oracle import ACTIVATIONS, assert_product, constant_weight, finish, randn, random_weight

import narrowgauge as ng

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BOTH_KERNELS = pytest.mark.parametrize("rows", [3, 100])


@BOTH_KERNELS
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("group_size", [None, 32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_every_format(device, rows, dtype, zeros, group_size, bits):
    w, dense = random_weight(208, 1096, device, bits, group_size, zeros, dtype)  # the last group is short
    x = randn(rows, 1096, device=device, dtype=dtype)
    assert_product(ng.linear(x, w), x, dense)


@BOTH_KERNELS
@pytest.mark.parametrize(("dtype", "scales"), [(BF16, FP16), (FP16, BF16), (BF16, FP32), (FP16, FP32)], ids=str)
def test_scales_keep_their_precision(device, rows, dtype, scales):
    """One-hot rows read the weight back, and only its product with the scale may be rounded."""
    w, dense = random_weight(208, 1096, device, dtype=scales)
    y = ng.linear(torch.eye(rows, 1096, dtype=dtype, device=device), w)
    info = torch.finfo(dtype)
    assert ((y - dense.T[:rows]).abs() <= 0.51 * info.eps * dense.T[:rows].abs() + 8 * info.eps * info.tiny).all()


@BOTH_KERNELS
def test_a_scale_too_small_for_fp16_is_applied_before_rounding(device, rows):
    codes = torch.full((16, 1024), 255, dtype=torch.uint8, device=device)
    w = ng.IntWeight.from_codes(codes, torch.full((16, 8), 1e-6, device=device), bits=8)
    y = ng.linear(torch.ones(rows, 1024, dtype=FP16, device=device), w)
    assert ((y.double() / (1024 * 127e-6) - 1).abs() <= 2**-10).all()


EPILOGUES = [
    *({"bias": "vector", "activation": name} for name in ACTIVATIONS),
    {"bias": "matrix", "activation": "gelu", "residual": BF16, "combine": "mul", "post": "relu"},
    {"residual": BF16},
    {"bias": FP32, "residual": FP32, "post": "relu"},
    {"activation": "silu", "gated": True},
    {"bias": "matrix", "activation": "gelu_tanh", "gated": True, "residual": BF16},
]


def operands(options, rows, n, device):
    options = dict(options)
    if kind := options.get("bias"):
        shape = (rows, n) if kind == "matrix" else (n,)
        options["bias"] = randn(*shape, device=device, dtype=FP32 if kind == FP32 else BF16, seed=2)
    if dtype := options.get("residual"):
        options["residual"] = randn(rows, n // 2 if options.get("gated") else n, device=device, dtype=dtype, seed=3)
    return options


@BOTH_KERNELS
@pytest.mark.parametrize("options", EPILOGUES, ids=str)
def test_every_epilogue(device, rows, options):
    w, dense = random_weight(208, 1096, device, 8, None)
    x, options = randn(rows, 1096, device=device), operands(options, rows, 208, device)
    assert_product(ng.linear(x, w, **options), x, dense, **options)
    assert_product(ng.reference.linear(x, w, **options), x, dense, **options)


@BOTH_KERNELS
@pytest.mark.parametrize("n", [2, 74, 200])
def test_gate_and_up_pair_off_the_tile_grid(device, rows, n):
    w, dense = random_weight(n, 1096, device)
    x, options = randn(rows, 1096, device=device), operands(EPILOGUES[-1], rows, n, device)
    assert_product(ng.linear(x, w, **options), x, dense, **options)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_over_their_whole_range(device, activation):
    bias = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([-6e4, -300, -30, 30, 300, 6e4])]).to(device)
    w = constant_weight(4096, 128, device)
    y = ng.linear(torch.zeros(1, 128, dtype=FP16, device=device), w, bias, activation=activation)
    expected = finish(bias.double(), activation=activation)
    assert ((y[0] - expected).abs() <= 2**-11 * 1.1 * expected.abs() + 1e-6).all()


@pytest.mark.parametrize("rows", [1, 2, 4, 8, 9, 16, 17, 33, 65, 129, 257, 700, 2100])
@pytest.mark.parametrize(("n", "k"), [(576, 960), (1368, 2048)])
def test_row_counts(device, rows, n, k):
    w, dense = random_weight(n, k, device, group_size=64)
    x = randn(rows, k, device=device)
    assert_product(ng.linear(x, w), x, dense)


def embed(tensor, offset, gap, transpose):
    """The same values in a view of a buffer that is otherwise NaN."""
    rows, width = tensor.shape[::-1] if transpose else tensor.shape
    buffer = torch.full((offset + rows * (width + gap) + 8,), torch.nan, dtype=tensor.dtype, device=tensor.device)
    view = buffer.as_strided((rows, width), (width + gap, 1), offset)
    return (view.T if transpose else view).copy_(tensor), buffer


PLACEMENTS = st.tuples(st.sampled_from([0, 1, 8]), st.sampled_from([0, 1, 8]), st.sampled_from([False, False, True]))


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.sampled_from([1, 7, 20, 31]),
    n=st.integers(1, 40) | st.sampled_from([48, 144]),
    k=st.integers(1, 250),
    placements=st.tuples(*[PLACEMENTS] * 4),
)
def test_any_size_stride_and_alignment(device, rows, n, k, placements):
    w, dense = random_weight(n, k, device, group_size=32, zeros=True)
    tensors = [randn(rows, size, device=device, seed=seed) for seed, size in enumerate((k, n, n, n))]
    (x, _), (bias, _), (residual, _), (out, buffer) = (embed(t, *p) for t, p in zip(tensors, placements, strict=True))
    out.fill_(torch.nan)
    assert ng.linear(x, w, bias, residual=residual, out=out) is out
    assert_product(out, x, dense, bias, residual=residual)
    assert buffer.isnan().sum() == buffer.numel() - out.numel()


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (1, 1, 3), (2, 2)])
def test_leading_dimensions(device, leading):
    w, dense = random_weight(208, 1096, device)
    x = randn(*leading, 1096, device=device)
    assert_product(ng.linear(x, w), x, dense)


@BOTH_KERNELS
def test_rows_without_one_stride(device, rows):
    w, dense = random_weight(208, 1096, device)
    for x in (
        randn(1, 1096, device=device).expand(rows, -1),
        randn(2, rows, 1096, device=device).transpose(0, 1),
        randn(rows, 2192, device=device)[:, ::2],
    ):
        assert_product(ng.linear(x, w), x, dense)


@BOTH_KERNELS
def test_act_order_and_slices(device, rows):
    w, dense = random_weight(208, 1096, device, zeros=True, act_order=True)
    x = randn(rows, 1096, device=device)
    assert_product(ng.linear(x, w), x, dense)
    assert_product(ng.linear(x[:, 100:700], w[16:96, 100:700]), x[:, 100:700], dense[16:96, 100:700])


@BOTH_KERNELS
def test_out_may_share_memory_with_any_operand(device, rows):
    w, dense = random_weight(1024, 1024, device)
    x, residual = randn(rows, 1024, device=device), randn(rows + 1, 1024, device=device, seed=2)
    for shift in (0, 1):
        shared = residual.clone()
        y = ng.linear(x, w, residual=shared[:rows], out=shared[shift : rows + shift])
        assert_product(y, x, dense, residual=residual[:rows])
    shared = x.clone()
    assert_product(ng.linear(shared, w, out=shared), x, dense)


@BOTH_KERNELS
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_non_finite_input_stays_in_its_row(device, rows, poison):
    w, dense = random_weight(208, 1096, device)
    x = randn(rows, 1096, device=device)
    x[1, 1095] = poison
    y = ng.linear(x, w)
    assert not y[1].isfinite().any()
    assert_product(y[::2], x[::2], dense)
    assert not ng.linear(x, w, activation="relu", post="relu")[1].isfinite().all()


@BOTH_KERNELS
@pytest.mark.parametrize(("value", "scale"), [(2.0**-80, 2.0**-20), (2.0**100, 2.0**6), (2.0**-90, 2.0**100)])
def test_bfloat16_keeps_its_range(device, rows, value, scale):
    x = torch.full((rows, 1024), value, dtype=BF16, device=device)
    assert (ng.linear(x, constant_weight(208, 1024, device, scale)) == 1024 * value * scale).all()


@BOTH_KERNELS
def test_sums_are_not_narrowed_before_the_epilogue(device, rows):
    """The product, 131072 + 128, overflows fp16 and is no bf16 number."""
    x = torch.ones(rows, 1025, dtype=FP16, device=device)
    bias = torch.full((208,), -131072.0, device=device)
    assert (ng.linear(x, constant_weight(208, 1025, device, 128.0), bias) == 128).all()


def ones_weight(n, k, scales, device, group_size, group_index=None):
    codes = torch.full((n, k), 9, dtype=torch.uint8, device=device)
    scales = torch.tensor(scales, dtype=BF16, device=device).expand(n, -1)
    return ng.IntWeight.from_codes(codes, scales, group_size=group_size, group_index=group_index)


def test_ragged_shapes_and_shards(device):
    x = torch.ones(3, 192, dtype=BF16, device=device)
    assert (ng.linear(x, ones_weight(72, 192, [0.5, 1, 2], device, 64)) == 224).all()
    whole = ones_weight(72, 384, [1, 2, 4], device, 128)
    assert (ng.linear(x, whole[:, :192]) == 256).all()
    assert (ng.linear(x, whole[:, 192:]) == 640).all()


def test_act_order_scales_follow_their_columns(device):
    w = ones_weight(16, 256, [1, 4], device, 128, torch.arange(256) % 2)
    assert (ng.linear(torch.eye(256, dtype=BF16, device=device)[1], w) == 4).all()
    assert (ng.linear(torch.ones(128, dtype=BF16, device=device), w[:, :128]) == 320).all()


@pytest.mark.parametrize(("zero", "expected"), [(8, 64), (7, 128), (0, 576)])
def test_zero_points_are_taken_as_given(device, zero, expected):
    codes = torch.full((16, 128), 9, dtype=torch.uint8, device=device)
    w = ng.IntWeight.from_codes(
        codes, torch.full((16, 1), 0.5, device=device), torch.full((16, 1), zero, device=device)
    )
    assert (ng.linear(torch.ones(1, 128, dtype=BF16, device=device), w) == expected).all()


@pytest.mark.parametrize("rows", [4, 40])
def test_misaligned_views_after_an_aligned_call(device, rows):
    w = constant_weight(128, 128, device)
    for x in (
        torch.ones(rows, 128, dtype=BF16, device=device),
        torch.ones(rows * 128 + 1, dtype=BF16, device=device)[1:].view(rows, 128),
        torch.ones(rows, 129, dtype=BF16, device=device)[:, :128],
    ):
        assert (ng.linear(x, w) == 128).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"activation": ["relu"]}, r"activation is \['relu'\]"),
        ({"combine": "sub"}, "combine is 'sub'"),
        ({"post": "gelu"}, "post is 'gelu'"),
        ({"inputs": "fp8"}, "inputs is 'fp8'"),
        ({"gated": True}, "w has 17 rows"),
        ({"x": torch.ones(2, 64, dtype=BF16)}, r"x has shape \(2, 64\)"),
        ({"x": torch.ones(2, 128, dtype=torch.int32)}, "x has dtype torch.int32"),
        ({"bias": torch.ones(16)}, r"bias has shape \(16,\)"),
        ({"residual": torch.ones(1, 17)}, r"residual has shape \(1, 17\)"),
        ({"out": torch.ones(2, 17)}, "out has dtype torch.float32"),
    ],
)
def test_bad_arguments_are_named(device, change, message):
    arguments = {"x": torch.ones(2, 128, dtype=BF16), "w": constant_weight(17, 128, device)} | change
    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    for function in (ng.linear, ng.reference.linear):
        with pytest.raises(ValueError, match=message):
            function(**arguments)


def test_wrong_kinds_and_devices_are_named(device):
    x, w = torch.ones(2, 128, dtype=BF16, device=device), constant_weight(16, 128, device)
    with pytest.raises(TypeError, match="w is a Tensor"):
        ng.linear(x, w.dequantize())
    with pytest.raises(TypeError, match="bias is a float"):
        ng.linear(x, w, 1.0)
    with pytest.raises(ValueError, match="bias is on meta"):
        ng.linear(x, w, torch.ones(16, device="meta"))
    with pytest.raises(ValueError, match="pick one expert"):
        ng.linear(x, ng.quantize_weight(torch.ones(2, 16, 128, device=device)))
