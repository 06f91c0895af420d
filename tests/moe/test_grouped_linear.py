import copy
from unittest import mock

import pytest
import torch
from fp8_oracle import FP8_SUMS, TILES, values_of
from linear_oracle import assert_finished, randn
from moe_oracle import random_routing
from torch.utils.checkpoint import checkpoint

import narrowgauge as ng
from narrowgauge.quantize.split import api as quantizer

COUNTS, K, N, BF16 = [70, 0, 1, 300, 0], 272, 144, torch.bfloat16
BOTH = pytest.mark.parametrize("precision", ["fp8", "bf16"])


def make(device, precision="fp8", k=K, n=N, dtype=BF16):
    torch.manual_seed(0)
    layer = ng.nn.GroupedLinear(len(COUNTS), k, n, True, precision=precision, device=device, dtype=dtype)
    return layer, randn(sum(COUNTS), k, device=device, dtype=dtype).requires_grad_()


def passes(layer, x, splits=COUNTS, call=None):
    """The result, and the gradients for x, the weight and the bias."""
    y = (call or layer)(x, splits)
    upstream = randn(*y.shape, device=y.device.type, dtype=y.dtype, seed=7)
    return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), upstream, allow_unused=True)


def same(first, second):
    return all(map(torch.equal, first, second))


@BOTH
@pytest.mark.parametrize(("k", "n", "dtype"), [(K, N, BF16), (131, 75, torch.float32)])
def test_each_product_against_the_formula(device, precision, k, n, dtype):
    layer, x = make(device, precision, k, n, dtype)
    x = torch.cat([x, x[:9] * torch.nan])  # past the splits
    y, for_x, for_weight, for_bias = passes(layer, x, torch.tensor(COUNTS, device=device))
    upstream, start = randn(*y.shape, device=device, dtype=dtype, seed=7), 0

    def rounded(values, block=(1, 128)):
        if precision == "bf16":
            return values.detach().bfloat16().double()
        return values_of(ng.reference.quantize_fp8(values, block=block, power_of_two=True))

    # In bf16 the sums are rounded to that, whatever the dtype.
    error = FP8_SUMS if precision == "fp8" else 2**-6
    for expert, count in enumerate(COUNTS):
        own, weight, start = slice(start, start + count), rounded(layer.weight[expert], TILES), start + count
        assert_finished(y[own], rounded(x[own]), weight, error, layer.bias[expert])
        assert_finished(for_x[own], rounded(upstream[own]), weight.T, error)
        assert_finished(for_weight[expert], rounded(upstream[own].T), rounded(x[own].T), error)
        torch.testing.assert_close(for_bias[expert], upstream[own].double().sum(0).to(dtype), atol=2**-14, rtol=2**-7)
    assert not y[-9:].any() and not for_x[-9:].any()
    assert not for_weight[[1, 4]].any() and not for_bias[[1, 4]].any()


@BOTH
def test_no_rows(device, precision):
    layer, x = make(device, precision)
    y, for_x, for_weight, for_bias = passes(layer, x[:0], [0] * 5)
    assert (y.shape, for_x.shape, for_weight.shape) == ((0, N), (0, K), (5, N, K))
    assert not for_weight.any() and not for_bias.any()


@BOTH
def test_a_list_and_a_tensor_agree(device, precision):
    layer, x = make(device, precision)
    assert same(passes(layer, x), passes(layer, x, torch.tensor([70, -3, 1, 2**40, 5], device=device)))


def test_only_the_columnwise_copy_is_kept(device):
    layer, x = make(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x.repeat(8, 1), [8 * count for count in COUNTS])
    kept = sum(t.untyped_storage().nbytes() for t in saved if t is not layer.weight)
    assert 0.5 < kept / (8 * x.nbytes) < 0.56


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_columnwise_copy_without_gradients(device, mode):
    layer, x = make(device)
    expected = layer(x, COUNTS)
    with mock.patch.object(quantizer, "run", wraps=quantizer.run) as run, mode():
        assert torch.equal(layer(x, COUNTS), expected)
        with layer.frozen_weights():
            assert torch.equal(layer(x, COUNTS), expected)
    assert [call.args[2].columnwise for call in run.call_args_list] == [False] * 4


def test_weights_are_requantised_unless_frozen(device):
    layer, x = make(device)
    before = passes(layer, x)
    with layer.frozen_weights():
        with torch.inference_mode():
            layer(x, COUNTS)
        assert same(passes(layer, x), before)
        layer.weight.data.mul_(2)
        with layer.frozen_weights():
            assert same(passes(layer, x), before)
        assert same(passes(layer, x), before)
        twin = copy.deepcopy(layer)
    assert torch.equal(passes(layer, x)[1], 2 * before[1]) and torch.equal(passes(twin, x)[1], 2 * before[1])


@BOTH
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_add_up_in_a_buffer(device, precision, compiled):
    layer, x = make(device, precision)
    layer(x, COUNTS).sum().backward()
    once, layer.weight.grad = layer.weight.grad.float(), None
    layer.gradient_buffer = torch.ones(5, N, K, device=device)
    call = torch.compile(layer, fullgraph=True) if compiled else layer
    for y in [call(x, COUNTS) for _ in range(3)]:
        y.sum().backward()
    assert layer.weight.grad is None
    torch.testing.assert_close(layer.gradient_buffer - 1, 3 * once, rtol=2**-8, atol=2**-18)


def test_the_buffer_gets_only_gradients_that_are_asked_for(device):
    layer, x = make(device)
    layer.gradient_buffer = torch.zeros(5, N, K, device=device)
    loss = layer(x, COUNTS).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward(inputs=[x], retain_graph=True)
    assert not layer.gradient_buffer.any()
    loss.backward(inputs=[layer.weight])
    assert layer.gradient_buffer.any()


@BOTH
def test_over_a_thousand_experts(device, precision):
    layer = ng.nn.GroupedLinear(1030, 16, 16, precision=precision, device=device, dtype=BF16)
    torch.nn.init.constant_(layer.weight, 0.5)
    y = layer(layer.weight.new_ones(3, 16), [1] + [0] * 1028 + [2])
    y.sum().backward()
    assert (y == 8).all() and layer.weight.grad.mean((1, 2)).tolist() == [1] + [0] * 1028 + [2]


@BOTH
def test_autocast(device, precision):
    layer, x = make(device, precision, dtype=torch.float32)
    with torch.autocast(device, BF16):
        found = passes(layer, x)
    assert [t.dtype for t in found] == [BF16] + [torch.float32] * 3
    assert same(found, passes(layer, x, call=lambda x, splits: layer(x.bfloat16(), splits)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    layer, x = make(device)
    expected = passes(layer, x)
    with layer.frozen_weights():
        y = checkpoint(layer, x, COUNTS, use_reentrant=reentrant)
    y.backward(randn(*y.shape, device=device, seed=7))
    assert same((y, x.grad, layer.weight.grad, layer.bias.grad), expected)


def test_frozen_parameters_get_no_gradient(device):
    layer, x = make(device)
    expected = passes(layer, x)[1]
    y = layer.requires_grad_(False)(x, COUNTS)
    y.backward(randn(*y.shape, device=device, seed=7))
    assert torch.equal(x.grad, expected) and layer.weight.grad is None


@BOTH
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_routed_step_compiles_whole(device, precision, backend):
    layer, x = make(device, precision)

    def step(x, routed):
        rows, routing = ng.permute(x, routed[0], 5)
        return ng.combine(layer(rows, routing.splits), routing, routed[1])

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for tokens in (100, 150, 170):
        given = x[:tokens], random_routing(tokens, 2, 5, device)
        assert same(passes(layer, *given, compiled), passes(layer, *given, step))
    with layer.frozen_weights():
        assert all(same(passes(layer, *given, compiled), passes(layer, *given, step)) for _ in range(2))


def test_bad_input():
    layer, x = make("cpu")
    for call, message in (
        (lambda: layer(x[:, :8], COUNTS), "x is"),
        (lambda: layer(x[None], COUNTS), "x is"),
        (lambda: layer(x, COUNTS[:-1]), "5 groups"),
        (lambda: layer(x[1:], COUNTS), "sums to"),
        (lambda: layer(x, torch.ones(4).int()), r"\(5,\)"),
        (lambda: ng.nn.GroupedLinear(2, 8, 8, precision="fp4"), "precision"),
        (lambda: ng.nn.GroupedLinear(0, 8, 8), "1 or more"),
        (lambda: setattr(layer, "gradient_buffer", layer.weight.detach()) or layer(x, COUNTS), "gradient_buffer"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
