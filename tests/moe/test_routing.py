import pytest
import torch
from linear_oracle import randn
from moe_oracle import assert_rows, random_routing

import narrowgauge as ng


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "width"), [(1, 1, 1, 8), (37, 3, 5, 2056), (3000, 10, 300, 24), (130, 8, 4, 131)]
)
def test_rows_are_sorted_by_expert_and_then_by_token(device, tokens, top_k, experts, width):
    x, (ids, _) = randn(tokens, width, device=device), random_routing(tokens, top_k, experts, device)
    flat = ids.flatten().tolist()
    order = sorted((slot for slot, expert in enumerate(flat) if 0 <= expert < experts), key=flat.__getitem__)
    places = {slot: row for row, slot in enumerate(order)}
    for function in (ng.permute, ng.reference.permute):
        rows, routing = function(x, ids, experts)
        assert routing.splits.tolist() == [flat.count(expert) for expert in range(experts)]
        assert routing.slots.tolist() == order + [-1] * (len(flat) - len(order))
        assert routing.rows.flatten().tolist() == [places.get(slot, -1) for slot in range(len(flat))]
        assert torch.equal(rows[: len(order)], x[[slot // top_k for slot in order]]) and not rows[len(order) :].any()


@pytest.mark.parametrize(("top_k", "width", "dtype"), [(3, 1032, torch.bfloat16), (10, 131, torch.float32)])
def test_there_and_back_with_gradients(device, top_k, width, dtype):
    ids, weights = random_routing(50, top_k, 6, device)
    x, weights = randn(50, width, device=device, dtype=dtype).requires_grad_(), weights.requires_grad_()
    gains = 2.0 ** torch.arange(6, device=device)
    rows, routing = ng.permute(x, ids, 6)
    by_row = torch.full((len(rows),), torch.nan, dtype=dtype, device=device)  # what is past the splits must not count
    by_row[: routing.splits.sum()] = gains.repeat_interleave(routing.splits)
    y = ng.combine(rows * by_row[:, None], routing, weights)
    terms = (weights.double() * gains[ids.clamp(0, 5)]).where((ids >= 0) & (ids < 6), 0)
    expected, upstream = x.double() * terms.sum(1, keepdim=True), randn(*y.shape, device=device, dtype=dtype, seed=5)
    found, wanted = (torch.autograd.grad(result, (x, weights), upstream.to(result.dtype)) for result in (y, expected))
    eps, sizes = max(torch.finfo(dtype).eps, 2**-20), terms.norm(dim=1) * width**0.5
    assert_rows(y, expected, eps, sizes)
    assert_rows(found[0], wanted[0].double(), 2 * eps, sizes)
    torch.testing.assert_close(found[1], wanted[1], rtol=0, atol=2**-12 * width**0.5)


def test_leading_axes_strides_and_default_weights(device):
    x, ids = randn(24, 6, 2, device=device).permute(2, 1, 0), random_routing(2, 12, 4, device)[0].int().T.view(2, 6, 2)
    rows, routing = ng.permute(x, ids.clamp(0, 3), 4)
    assert torch.equal(ng.combine(rows, routing), 2 * x)
    assert torch.equal(ng.reference.combine(rows, routing), 2 * x)


def test_ids_of_other_ranks_add_nothing(device):
    x, ids = randn(2, 8, device=device), torch.tensor([[1, 2**32 + 1], [-(2**32), 2]], device=device)
    rows, routing = ng.permute(x, ids, 2)
    y = ng.combine(rows, routing, torch.tensor([[2, torch.nan], [torch.inf, 1]], device=device))
    assert routing.splits.tolist() == [0, 1] and torch.equal(y[0], 2 * x[0]) and not y[1].any()


def test_no_tokens(device):
    x, weights = (torch.zeros(0, size, device=device, requires_grad=True) for size in (8, 2))
    rows, routing = ng.permute(x, weights.long(), 3)
    ng.combine(rows, routing, weights).sum().backward()
    assert routing.splits.tolist() == [0] * 3 and (x.grad.shape, weights.grad.shape) == ((0, 8), (0, 2))


def test_bad_input():
    x, ids = torch.ones(4, 8), torch.zeros(4, 2).long()
    rows, routing = ng.permute(x, ids, 3)
    for call, message in (
        (lambda: ng.permute(x, ids.float(), 3), "expert_ids is"),
        (lambda: ng.permute(x, ids[:3], 3), "expert_ids is"),
        (lambda: ng.permute(x, ids[:, 0], 3), "top_k"),
        (lambda: ng.permute(x, ids, 0), "experts is 0"),
        (lambda: ng.permute(x, [[0]], 3), "must be a tensor"),
        (lambda: ng.combine(rows[1:], routing), "y is"),
        (lambda: ng.combine(rows, routing, x), "expert_weights is"),
        (lambda: ng.combine(rows, ids), "Routing"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
