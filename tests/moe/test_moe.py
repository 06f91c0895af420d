import pytest
import torch
from linear_oracle import randn
from moe_oracle import assert_moe, assert_rows, dense_moe, random_experts, random_layer, random_routing

import narrowgauge as ng


# With 12 experts and a top_k of 3, these reach each kernel and each size of tile.
@pytest.mark.parametrize("tokens", [1, 3, 7, 50, 120, 250, 1100])
@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
def test_against_the_formula(device, kind, tokens):
    weights, dense = random_layer(kind, 12, 640, 384, device)
    x, routing = randn(tokens, 640, device=device), random_routing(tokens, 3, 12, device)
    y = ng.moe(x, *weights, *routing)
    assert_moe(y, x, dense, *routing, fp8=kind == "fp8" and x.is_cuda and tokens > 128)
    assert torch.equal(ng.moe(x, *weights, *routing), y)


@pytest.mark.parametrize("tokens", [1, 7, 50, 700])
@pytest.mark.parametrize(
    ("kind", "hidden", "inner", "dtype", "activation"),
    [
        ("int4-zeros", 200, 72, torch.float16, "gelu_tanh"),
        ("int4-act-order", 192, 128, torch.bfloat16, "gelu"),
        ("int8", 203, 75, torch.bfloat16, "relu"),
        ("fp8-rows", 203, 75, torch.float16, "identity"),
    ],
)
def test_other_formats_and_sizes_off_the_grid(device, kind, hidden, inner, dtype, activation, tokens):
    weights, dense = random_layer(kind, 12, hidden, inner, device, dtype)
    x, (ids, shares) = (
        randn(hidden + 1, tokens, device=device, dtype=dtype)[1:].T,
        random_routing(tokens, 3, 12, device),
    )
    ids, shares = ids.int().T.contiguous().T, shares.to(dtype).T.contiguous().T
    y = ng.moe(x, *weights, ids, shares, activation=activation, inputs="16bit")
    assert_moe(y, x, dense, ids, shares, activation)


@pytest.mark.parametrize("tokens", [1, 7, 50, 700])
@pytest.mark.parametrize(("kind", "hidden", "inner"), [("fp8", 640, 384), ("fp8-rows", 203, 75)])
def test_quantised_inputs(device, kind, hidden, inner, tokens):
    weights, dense = random_layer(kind, 12, hidden, inner, device)
    x, routing = randn(tokens, hidden, device=device), random_routing(tokens, 3, 12, device)
    y = ng.moe(x, *weights, *routing, inputs="fp8")
    assert_moe(y, x, dense, *routing, fp8=True)
    # The PyTorch form rounds the same inner rows, so only those that fall the other way count.
    expected = ng.reference.moe(x, *weights, *routing, inputs="fp8").double()
    assert (y - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize(("kind", "tokens"), [("int4", 2), ("fp8", 2), ("int4", 600), ("fp8", 30), ("fp8", 2500)])
def test_many_experts_and_a_wide_choice(device, kind, tokens):
    weights, dense = random_layer(kind, 160, 128, 128, device)
    x, routing = randn(tokens, 128, device=device), random_routing(tokens, 10, 160, device)
    assert_moe(ng.moe(x, *weights, *routing, inputs="16bit"), x, dense, *routing)


@pytest.mark.parametrize("tokens", [1, 7, 50, 1100])
@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_ids_of_other_ranks_add_nothing_and_a_nan_stays_in_its_token(device, kind, tokens):
    weights, _ = random_layer(kind, 12, 640, 384, device)
    x, (ids, shares) = randn(tokens, 640, device=device), random_routing(tokens, 3, 12, device)
    elsewhere = torch.tensor([12, -1, 2**32 + 1], device=device).expand(tokens, 3)
    assert not ng.moe(x * torch.nan, *weights, elsewhere, shares * torch.nan).any()
    x[0, 5], ids[0, 0] = torch.nan, 0
    assert ng.moe(x, *weights, ids, shares).isnan().any(1).tolist() == [True] + [False] * (tokens - 1)


def test_expert_parallel_shards_add_up(device):
    weights, dense = random_layer("int4", 12, 640, 384, device)
    x, (ids, shares) = randn(25, 640, device=device), random_routing(25, 3, 12, device)
    parts = [ng.moe(x, *(w[first : first + 6] for w in weights), ids - first, shares) for first in (0, 6)]
    assert_moe(sum(parts), x, dense, ids, shares)


def test_leading_axes_out_and_mixed_weights(device):
    gate_up, down = random_experts("fp8", 12, 768, 640, device), random_experts("int4", 12, 640, 384, device)
    x, (ids, shares) = randn(50, 640, device=device), random_routing(50, 3, 12, device)
    arguments = gate_up[0], down[0], ids.view(5, 10, 3), shares.view(5, 10, 3)
    y = ng.moe(x.view(5, 10, 640), *arguments)
    assert_moe(y.view(50, 640), x, (gate_up[1], down[1]), ids, shares)
    inplace = x.view(5, 10, 640)
    assert ng.moe(inplace, *arguments, out=inplace) is inplace and torch.equal(inplace, y)
    assert ng.moe(x[:0], *arguments[:2], ids[:0], shares[:0]).shape == (0, 640)


@pytest.mark.parametrize(
    ("kind", "hidden", "inner", "activation"),
    [
        ("int4", 640, 384, "silu"),
        ("fp8", 640, 384, "silu"),
        ("int4-act-order", 192, 128, "gelu"),
        ("int8", 203, 75, "gelu_tanh"),
        ("fp8-rows", 203, 75, "identity"),
    ],
)
def test_gradients(device, kind, hidden, inner, activation):
    weights, dense = random_layer(kind, 12, hidden, inner, device)
    x, (ids, shares) = randn(50, hidden, device=device).requires_grad_(), random_routing(50, 3, 12, device)
    inputs, upstream = (x, shares.requires_grad_()), randn(50, hidden, device=device, seed=5)
    found = torch.autograd.grad(ng.moe(x, *weights, ids, shares, activation=activation), inputs, upstream)
    exact = x.detach().double().requires_grad_(), shares
    wanted = torch.autograd.grad(dense_moe(exact[0], dense, ids, shares, activation), exact, upstream.double())
    assert_rows(found[0], wanted[0], 2**-6)
    assert_rows(found[1].flatten(), wanted[1].double().flatten(), 2**-6)
    assert not found[1][(ids < 0) | (ids > 11)].any()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_compiles_whole(device, kind, backend):
    weights, _ = random_layer(kind, 12, 640, 384, device)
    compiled = torch.compile(lambda *given: ng.moe(given[0], *weights, *given[1:]), fullgraph=True, backend=backend)
    for tokens in (7, 50):
        x, routing = randn(tokens, 640, device=device).requires_grad_(), random_routing(tokens, 3, 12, device)
        results = compiled(x, *routing), ng.moe(x, *weights, *routing)
        assert torch.equal(*results) and torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_exports_with_any_batch_and_length():
    weights, _ = random_layer("int4", 4, 128, 128, "cpu")

    class Layer(torch.nn.Module):
        def forward(self, x, ids, shares):
            return ng.moe(x, *weights, ids, shares)

    def inputs(*sizes):
        tensors = randn(sizes[0] * sizes[1], 128, device="cpu"), *random_routing(sizes[0] * sizes[1], 2, 4, "cpu")
        return tuple(tensor.unflatten(0, sizes) for tensor in tensors)

    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(Layer(), inputs(2, 5), dynamic_shapes=(free,) * 3).module()
    assert torch.equal(exported(*inputs(3, 7)), Layer()(*inputs(3, 7)))


def test_bad_input(device):
    (gate_up, down), _ = random_layer("int4", 4, 128, 128, device)
    x, (ids, shares) = randn(5, 128, device=device), random_routing(5, 2, 4, device)
    good = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": shares}
    for name, value in (
        ("x", x[:, :64]),
        ("x", x.double()),
        ("gate_up", x),
        ("gate_up", down),
        ("down", down[:3]),
        ("down", down[0]),
        ("expert_ids", ids.float()),
        ("expert_ids", ids[:4]),
        ("expert_ids", None),
        ("expert_weights", shares[:, :1]),
        ("expert_weights", shares.to("meta")),
        ("activation", "swish"),
        ("inputs", "fp8"),
        ("out", x.float()),
    ):
        for function in (ng.moe, ng.reference.moe):
            with pytest.raises((TypeError, ValueError), match=name):
                function(**good | {name: value})
    with pytest.raises(ValueError, match="out is given"):
        ng.moe(x, gate_up, down, ids, shares.requires_grad_(), out=x)
