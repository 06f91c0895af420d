"""`linear` under autograd and the compiler."""

import pytest
import torch
from linear_oracle import assert_product, constant_weight, finish, randn, random_weight
from torch.autograd import forward_ad

import narrowgauge as ng


@pytest.mark.parametrize(
    ("rows", "n", "k", "form"),
    [
        (5, 208, 1096, {}),
        (0, 208, 1096, {}),
        (300, 75, 203, {"group_size": 32, "zeros": True, "dtype": torch.float16}),
        (130, 208, 320, {"bits": 8, "group_size": None, "zeros": True}),
        (9, 48, 320, {"bits": 8, "group_size": 64, "act_order": True}),
        (3300, 80, 1096, {}),
        (2000, 1000, 1096, {}),
    ],
)
def test_input_gradient(device, rows, n, k, form):
    w, dense = random_weight(n, k, device, **form)
    x = randn(rows, k, device=device, dtype=w.dtype).requires_grad_()
    upstream = randn(rows, n, device=device, dtype=w.dtype, seed=2)
    ng.linear(x, w).backward(upstream)
    assert_product(x.grad, upstream, dense.T)


@pytest.mark.parametrize(
    "options", [{}, {"activation": "silu", "gated": True, "combine": "mul"}, {"activation": "gelu", "post": "relu"}]
)
def test_gradients_through_the_epilogue(device, options):
    w, dense = random_weight(208, 1096, device)
    shapes = [(2, 3, 1096), (208,), (2, 3, 104 if options.get("gated") else 208)]
    ours = [randn(*shape, device=device, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    y = ng.linear(ours[0], w, ours[1], residual=ours[2], **options)
    assert_product(y, ours[0], dense, ours[1], residual=ours[2], **options)
    y.sum().backward()
    finish(exact[0] @ dense.T, exact[1], residual=exact[2], **options).sum().backward()
    for got, expected in zip(ours, exact, strict=True):
        assert ((got.grad - expected.grad).norm(dim=-1) <= 2**-7 * expected.grad.norm(dim=-1)).all()


def test_out_cannot_carry_a_gradient(device):
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="out is given while"):
        ng.linear(x, constant_weight(128, 128, device), out=torch.empty_like(x))


def test_autograd_notices_a_write_to_out(device):
    x = torch.ones(2, 128, dtype=torch.bfloat16, device=device)
    saved = x.clone()
    loss = (saved * torch.ones_like(x, requires_grad=True)).sum()
    ng.linear(x, constant_weight(128, 128, device), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole_for_any_row_count(device, backend):
    w = constant_weight(128, 128, device)
    function = torch.compile(lambda x: ng.linear(x, w), fullgraph=True, dynamic=True, backend=backend)
    for rows in (512, 2, 33):
        assert (function(torch.ones(rows, 128, dtype=torch.bfloat16, device=device)) == 128).all()


def test_compiled_module_matches_eager_in_both_directions(device):
    layer = ng.nn.QuantizedLinear(random_weight(208, 1096, device)[0], randn(208, device=device))
    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        x = randn(3, 1096, device=device).requires_grad_()
        y = function(x, activation="silu", gated=True)
        results.append((y, *torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_registration_is_consistent(device):
    w, _ = random_weight(208, 1096, device)
    x = randn(3, 1096, device=device).requires_grad_()
    stored = (*w.packed, None, [int(field or 0) for field in w.form])
    outcomes = torch.library.opcheck(
        torch.ops.narrowgauge.linear, (x, None, None, *stored, None, False, "add", None, x.dtype)
    )
    assert set(outcomes.values()) == {"SUCCESS"}


class Rectified(torch.nn.Module):
    def __init__(self, w):
        super().__init__()
        self.w = w

    def forward(self, x):
        return ng.linear(x, self.w, activation="relu")


def test_an_export_takes_any_batch_and_gives_no_wrong_gradient(device):
    x = torch.ones(3, 128, dtype=torch.bfloat16, device=device)
    model = Rectified(constant_weight(128, 128, device))
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    assert (exported(x[:2]) == 128).all()
    with pytest.raises(RuntimeError, match="traced without gradients"):
        exported(x.requires_grad_()).sum().backward()


def test_vmap_works_and_forward_mode_raises(device):
    w, x = constant_weight(128, 128, device), torch.ones(2, 3, 128, dtype=torch.bfloat16, device=device)
    assert (torch.vmap(lambda rows: ng.linear(rows, w))(x) == 128).all()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ng.linear(forward_ad.make_dual(x, x), w)
