"""`linear` and `QuantizedLinear` with FP8 weights."""

import copy

import pytest
import safetensors.torch
import torch
from fp8_oracle import E4M3, E5M2, ROWS, TILES, assert_matmul, random_fp8, same_bits, values_of
from linear_oracle import assert_product, randn

import narrowgauge as ng
from narrowgauge.gemm import slabs

BF16 = torch.bfloat16


def assert_linear(y, x, w, inputs, **options):
    rows = x.reshape(-1, x.shape[-1])
    flat = {name: v.flatten(0, -2) if torch.is_tensor(v) and v.ndim > 2 else v for name, v in options.items()}
    assert y.dtype == x.dtype and y.shape[:-1] == x.shape[:-1]
    assert_matmul(y.view(len(rows), -1), ng.reference.quantize_fp8(rows) if inputs == "fp8" else rows, w, **flat)


@pytest.mark.parametrize("inputs", ["16bit", "fp8"])
@pytest.mark.parametrize("rows", [1, 16, 50, 300])
@pytest.mark.parametrize(
    ("form", "n", "k", "dtype"),
    [({"block": TILES}, 384, 1024, BF16), ({"block": (1, None), "dtype": E5M2}, 75, 203, torch.float16)],
    ids=["tiles", "rows-off-the-grid"],
)
def test_products(device, inputs, rows, form, n, k, dtype):
    x, w = randn(rows, k, device=device, dtype=dtype), random_fp8(n, k, device=device, **form)
    assert_linear(ng.linear(x, w, inputs=inputs), x, w, inputs)
    assert_linear(ng.reference.linear(x, w, inputs=inputs), x, w, inputs)


@pytest.mark.parametrize("inputs", ["16bit", "fp8"])
@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("n", [256, 330])
def test_epilogues_on_strided_operands(device, inputs, rows, n):
    x, w = randn(2, rows, 300, device=device)[..., 1:257], random_fp8(n, 256, device=device, block=TILES)
    options = {
        "bias": randn(rows, 2, n, device=device, dtype=torch.float32, seed=2).transpose(0, 1),
        "residual": randn(2, rows, n // 2, device=device, seed=3),
        "activation": "gelu",
        "gated": True,
        "combine": "mul",
        "post": "relu",
    }
    assert_linear(ng.linear(x, w, inputs=inputs, **options), x, w, inputs, **options)


@pytest.mark.parametrize("rows", [4, 200])
def test_out_may_be_the_input_or_the_residual(device, rows):
    x, w = randn(rows, 256, device=device), random_fp8(256, 256, device=device, block=TILES)
    for inputs in ("16bit", "fp8"):
        y = x.clone()
        assert_linear(ng.linear(y, w, residual=y, inputs=inputs, out=y), x, w, inputs, residual=x)
        y = x.clone()
        assert_linear(ng.linear(x, w, residual=y, inputs=inputs, out=y), x, w, inputs, residual=x)


def test_auto_switches_after_16_rows_on_hopper(device):
    w, hopper = (
        random_fp8(128, 256, device=device, block=TILES),
        device == "cuda" and torch.cuda.get_device_capability()[0] == 9,
    )
    for rows, inputs in ((16, "16bit"), (17, "fp8" if hopper else "16bit")):
        x = randn(rows, 256, device=device)
        assert torch.equal(ng.linear(x, w), ng.linear(x, w, inputs=inputs))
        assert torch.equal(ng.reference.linear(x, w), ng.reference.linear(x, w, inputs=inputs))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("codes", [E4M3, E5M2])
def test_every_code_widens_exactly(device, codes, dtype, rows):
    data = torch.zeros(256, 128, dtype=torch.uint8, device=device)
    data[:, 3] = torch.arange(256)
    w = ng.FP8Tensor(data.view(codes), torch.ones(2, 1, device=device), TILES)
    for part in (w, w[:127], w[128:255], w[128:]):  # a CPU takes another way if it meets a NaN
        y = ng.linear(torch.ones(rows, 128, dtype=dtype, device=device), part, inputs="16bit")
        torch.testing.assert_close(y, part.data[:, 3].to(dtype).expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [TILES, ROWS, (1, None), (None, 128)])
def test_several_slabs_on_the_cpu(monkeypatch, block):
    monkeypatch.setattr(slabs, "SLAB", 1)
    x, w = randn(3, 300, device="cpu"), random_fp8(300, 300, device="cpu", block=block)
    assert_linear(ng.linear(x, w), x, w, "16bit")


def test_no_rows(device):
    assert ng.linear(randn(2, 0, 128, device=device), random_fp8(8, 128, device=device), inputs="fp8").shape == (
        2,
        0,
        8,
    )


@pytest.mark.parametrize("inputs", ["16bit", "fp8"])
@pytest.mark.parametrize("linear", [ng.linear, ng.reference.linear])
def test_gradients_pass_straight_through_the_rounding(device, linear, inputs):
    x, w, bias = (
        randn(40, 256, device=device),
        random_fp8(144, 256, device=device, block=TILES),
        randn(144, device=device),
    )
    upstream = randn(40, 144, device=device, seed=2)
    y = linear(x.requires_grad_(), w, bias.requires_grad_(), inputs=inputs)
    for_x, for_bias = torch.autograd.grad(y, (x, bias), upstream)
    assert_product(for_x, upstream, values_of(w).T)
    torch.testing.assert_close(for_bias, upstream.float().sum(0).to(BF16))


def test_bad_input():
    x, w = torch.ones(2, 128), random_fp8(8, 128, device="cpu")
    with pytest.raises(ValueError, match="inputs is 'int8'"):
        ng.linear(x, w, inputs="int8")
    with pytest.raises(ValueError, match="pick one expert"):
        ng.linear(x, random_fp8(2, 8, 128, device="cpu"))
    with pytest.raises(ValueError, match="w requires a gradient"):
        ng.linear(x, ng.FP8Tensor(w.data, w.scales.requires_grad_(), ROWS))
    with pytest.raises(ValueError, match=r"block is \(1, 64\)"):
        ng.FP8Config(block=(1, 64))


def make_layer(n, k, device, weights="fp8", seed=0):
    torch.manual_seed(seed)
    return ng.nn.QuantizedLinear.from_linear(torch.nn.Linear(k, n, dtype=BF16, device=device), weights)


@pytest.mark.parametrize(
    ("n", "k", "weights", "name", "shape"),
    [
        (256, 384, "fp8", "weight_scale_inv", (2, 3)),
        (576, 384, "fp8", "weight_scale", (576, 1)),
        (256, 200, "fp8", "weight_scale", (256, 1)),
        (200, 200, ng.FP8Config(power_of_two=True), "weight_scale_inv", (2, 2)),
        (64, 200, ng.FP8Config(block=ROWS, dtype=E5M2), "weight_scale", (64, 2)),
        (64, 200, ng.FP8Config(block=None), "weight_scale", (1,)),
    ],
)
def test_a_layer_is_stored_in_a_standard_layout_and_loads_bit_for_bit(device, n, k, weights, name, shape):
    layer, other = make_layer(n, k, device, weights), make_layer(n, k, device, weights, seed=1)
    state = layer.state_dict()
    assert {key: tuple(t.shape) for key, t in state.items()} == {"weight": (n, k), name: shape, "bias": (n,)}
    assert all(t.is_contiguous() for t in state.values())
    other.load_state_dict(state)
    x = randn(3, k, device=device)
    for loaded in (other, copy.deepcopy(layer), copy.deepcopy(layer).cpu().float().to(device, BF16)):
        assert loaded.weight.settled and loaded.weight.block == layer.weight.block
        assert same_bits(loaded.weight.data, layer.weight.data) and same_bits(loaded.weight.scales, layer.weight.scales)
        assert torch.equal(loaded(x), layer(x))
    assert_matmul(layer(x).detach(), x, layer.weight, layer.bias.detach())


def test_tied_layers_can_be_saved():
    weight = make_layer(256, 128, "cpu").weight
    layers = torch.nn.Sequential(*map(ng.nn.QuantizedLinear, (weight, weight, weight[:128])))
    assert same_bits(safetensors.torch.load(safetensors.torch.save(layers.state_dict()))["1.weight"], weight.data)


@pytest.mark.filterwarnings("ignore")
def test_a_layer_can_be_traced():
    layer, x = make_layer(256, 128, "cpu"), randn(3, 128, device="cpu")
    assert torch.equal(torch.jit.trace(layer, x)(2 * x), layer(2 * x))


def test_a_layer_takes_the_blocks_of_the_checkpoint():
    layer, theirs = make_layer(576, 256, "cpu"), make_layer(576, 256, "cpu", ng.FP8Config(), seed=1)
    layer.load_state_dict(theirs.state_dict())
    assert layer.weight.block == TILES and torch.equal(layer.weight.dequantize(), theirs.weight.dequantize())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "weight_scale_inv is missing"),
        ({"weight_scale_inv": torch.ones(1, 2)}, r"weight_scale_inv has shape \(1, 2\)"),
        ({"weight": torch.ones(256, 128)}, "weight has dtype torch.float32"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(changes, message):
    layer = make_layer(256, 128, "cpu")
    before, state = layer.weight, layer.state_dict() | changes
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({name: tensor for name, tensor in state.items() if tensor is not None})
    assert layer.weight is before


def test_a_layer_made_on_meta_is_nan_until_it_is_loaded():
    layer, real = make_layer(256, 128, "meta").to_empty(device="cpu"), make_layer(256, 128, "cpu")
    assert layer.weight.dequantize().isnan().all()
    layer.load_state_dict(real.state_dict())
    assert torch.equal(layer.weight.dequantize(), real.weight.dequantize())
