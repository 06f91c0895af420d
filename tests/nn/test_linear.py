import copy
import pickle

import pytest
import torch
from weight_cases import assert_holds, assert_product, make_case

import narrowgauge as ng
from narrowgauge.nn import QuantizedLinear

CASE = make_case((64, 256), group_size=128)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def layer(device):
    return QuantizedLinear(CASE.weight(device), torch.randn(64).to(device, torch.bfloat16))


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 256).to(device, torch.bfloat16)


def blank(weights="int4", device="cpu"):
    return QuantizedLinear.from_linear(torch.nn.Linear(256, 64, device=device, dtype=torch.bfloat16), weights)


@pytest.mark.parametrize(
    ("weights", "width", "scheme"),
    [
        ("int8", 100, (8, None, True)),
        ("int4", 256, (4, 128, True)),
        ("int4", 576, (4, 64, True)),
        ("int4", 96, (4, 32, True)),
        ("int4", 100, (4, 32, True)),
        (ng.IntConfig(bits=8, group_size=64, symmetric=False), 100, (8, 64, False)),
    ],
)
def test_from_linear(device, weights, width, scheme):
    linear = torch.nn.Linear(width, 10, device=device).eval()
    layer = QuantizedLinear.from_linear(linear, weights=weights)
    expected = ng.quantize_weight(linear.weight, bits=scheme[0], group_size=scheme[1], symmetric=scheme[2])
    assert (layer.weight.bits, layer.weight.group_size, layer.weight.symmetric) == scheme
    assert torch.equal(layer.weight.dequantize(), expected.dequantize())
    assert (layer.in_features, layer.out_features, layer.training) == (width, 10, False)
    assert list(layer.parameters()) == [linear.bias]
    assert list(layer.buffers()) == []
    assert f"bits={scheme[0]}" in repr(layer)


def test_bad_arguments():
    with pytest.raises(ValueError, match="weights is 'int3'"):
        blank("int3")
    with pytest.raises(ValueError, match="group_size is 100"):
        ng.IntConfig(group_size=100)
    with pytest.raises(TypeError, match="linear is a QuantizedLinear"):
        QuantizedLinear.from_linear(blank())
    with pytest.raises(ValueError, match="bias has shape"):
        QuantizedLinear(CASE.weight(), torch.ones(3))
    with pytest.raises(ValueError, match="weight has shape"):
        QuantizedLinear(make_case((2, 4, 32)).weight())


def test_forward(layer, x):
    assert_product(layer(x), x, CASE.values(), layer.bias)
    residual = torch.randn(2, 3, 64).to(x)
    assert_product(layer(x, residual=residual), x, CASE.values(), layer.bias.double() + residual)
    with pytest.raises(TypeError, match="activaton"):
        layer(x, activaton="relu")


def test_autocast(device, layer, x):
    with torch.autocast(device, torch.bfloat16):
        y = layer(x.float())
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, layer(x))


def test_autocast_for_another_device_is_ignored():
    x = torch.randn(2, 256, device="meta")
    with torch.autocast("cpu"):
        assert blank(device="meta")(x).dtype == torch.float32


def test_gradients(layer, x):
    x.requires_grad_()
    layer.bias.requires_grad_()
    upstream = torch.randint(-3, 4, (2, 3, 64)).to(x)
    layer(x).backward(upstream)
    assert_product(x.grad, upstream, CASE.values().T)
    assert torch.equal(layer.bias.grad, upstream.sum((0, 1)))


def test_compiles_without_a_graph_break(layer, x):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_product(compiled(x), x, CASE.values(), layer.bias)
    other = make_case((64, 256), group_size=128, seed=1)
    layer.load_state_dict(QuantizedLinear(other.weight(), layer.bias).state_dict())
    assert_product(compiled(x), x, other.values(), layer.bias)


def test_moves_follow_the_device_and_keep_the_scales(device):
    layer = QuantizedLinear(CASE.weight(), torch.ones(64))
    model = torch.nn.Sequential(layer)
    for move, place, dtype in [
        (lambda: model.to(device), device, torch.float32),
        (model.half, device, torch.float16),
        (model.cpu, "cpu", torch.float16),
        (lambda: model.to(device, torch.float32), device, torch.float32),
    ]:
        assert move() is model
        assert (layer.weight.device.type, layer.bias.device.type, layer.bias.dtype) == (place, place, dtype)
        assert layer.weight.dtype == torch.bfloat16
        assert_holds(layer.weight, CASE.values())


def test_copies_are_independent(layer, x):
    expected = layer(x)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    layer.load_state_dict(blank().state_dict())
    assert not torch.equal(layer(x), expected)
    for other in copies:
        assert torch.equal(other(x), expected)


def test_a_meta_layer_is_filled_by_loading(device, layer, x):
    emptied = blank(device="meta").to_empty(device=device)
    assert emptied(x).isnan().all()
    emptied.load_state_dict(layer.state_dict())
    assigned = blank(device="meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(emptied(x), layer(x))
    assert torch.equal(assigned(x), layer(x))
    with pytest.raises(NotImplementedError, match="meta"):
        blank(device="meta").to(device)


@pytest.mark.parametrize(
    ("symmetric", "act_order", "keys"),
    [
        (True, False, {"weight_packed", "weight_scale", "weight_shape"}),
        (False, False, {"weight_packed", "weight_scale", "weight_shape", "weight_zero_point"}),
        (True, True, {"qweight", "qzeros", "scales", "g_idx"}),
        (False, True, {"qweight", "qzeros", "scales", "g_idx"}),
    ],
)
def test_state_dict_round_trip(device, tmp_path, symmetric, act_order, keys):
    from safetensors.torch import load_file, save_file

    case = make_case((64, 256), 4, 128, symmetric, act_order, torch.float16)
    state = torch.nn.Sequential(QuantizedLinear(case.weight(device), torch.randn(64).bfloat16())).state_dict()
    assert set(state) == {f"0.{key}" for key in keys | {"bias"}}
    save_file(state, tmp_path / "layer.safetensors")
    stored = load_file(tmp_path / "layer.safetensors")
    model = torch.nn.Sequential(blank(device=device))
    model.load_state_dict(stored)
    assert set(stored) == set(state)
    assert (model[0].weight.device.type, model[0].weight.symmetric) == (device, symmetric)
    assert_holds(model[0].weight, case.values())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("act_order", [False, True])
def test_damaged_state_is_named_and_changes_no_weight(act_order):
    state = QuantizedLinear(make_case((64, 256), 4, 128, False, act_order).weight()).state_dict(prefix="0.")
    model = torch.nn.Sequential(blank(ng.IntConfig(symmetric=False)))
    weight = model[0].weight
    for name, tensor in state.items():
        for damaged, problem in [
            ({key: value for key, value in state.items() if key != name}, "is missing"),
            (state | {name: tensor[..., 1:]}, "has shape"),
            (state | {name: tensor.double()}, "has dtype"),
        ]:
            with pytest.raises(RuntimeError, match=f"{name} {problem}"):
                model.load_state_dict(damaged, strict=False)
    assert model[0].weight is weight


def test_state_of_another_kind_of_layer_is_refused():
    with pytest.raises(RuntimeError, match="weight_packed has shape"):
        blank().load_state_dict(blank("int8").state_dict())
    with pytest.raises(RuntimeError, match="weight_scale has shape"):
        blank().load_state_dict(blank(ng.IntConfig(group_size=64)).state_dict())
    with pytest.raises(RuntimeError, match=r"weight_shape is \[64, 255\]"):
        blank().load_state_dict(QuantizedLinear(make_case((64, 255), 4, 128).weight()).state_dict())
    report = blank().load_state_dict(torch.nn.Linear(256, 64).state_dict(), strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["weight_packed"], ["weight"])
