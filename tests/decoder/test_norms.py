import pytest
import torch

import narrowgauge as ng
from narrowgauge.decoder.norms import Norm, Router, add_and_normalize, normalize, normalize_heads, route
from narrowgauge.decoder.products import Affine, Experts, add_experts, project
from narrowgauge.nn.config import config_for

BF16 = torch.bfloat16
DTYPES = [BF16, torch.float16]


def random(*shape, device, dtype=BF16, scale=1.0):
    return (torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))) * scale).to(device, dtype)


def random_norm(width, device, dtype=BF16, offset=0.0, seed=0):
    return Norm(random(seed + 1, width, device=device, dtype=dtype)[seed].clone(), 1e-3, offset)


def exact_norm(x, norm):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * (norm.gains.double() + norm.offset)


def assert_rows(ours, exact, roundings=1):
    bound = roundings * torch.finfo(ours.dtype).eps / 2
    assert ours.shape == exact.shape and ((ours - exact).norm(dim=-1) <= bound * exact.norm(dim=-1)).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 4096), (37, 576), (3, 5376)])
def test_norms_and_residuals(device, dtype, tokens, width):
    y = (
        random(tokens, width, device=device, dtype=dtype)
        * torch.logspace(-2, 3, tokens, device=device, dtype=dtype)[:, None]
    )
    first, second = (random_norm(width, device, dtype, 1.0, seed) for seed in (0, 1))
    assert_rows(normalize(y, first._replace(offset=0.0)), exact_norm(y, first._replace(offset=0.0)))
    residual = random(tokens + 1, width, device=device, dtype=dtype)[1:]
    x, total = add_and_normalize(y, first, residual, second)
    assert_rows(total, exact_norm(y, first) + residual, 2)
    assert_rows(x, exact_norm(total, second))


@pytest.mark.parametrize(("tokens", "dim"), [(1, 128), (19, 80), (2, 256)])
def test_heads_are_normalised_in_place(device, tokens, dim):
    heads = random(tokens, 14, dim, device=device)
    before, norms = heads.clone(), [random_norm(dim, device, seed=seed) for seed in (0, 1)]
    normalize_heads(heads[:, :11], 8, *norms)
    assert_rows(heads[:, :8], exact_norm(before[:, :8], norms[0]))
    assert_rows(heads[:, 8:11], exact_norm(before[:, 8:11], norms[1]))
    assert torch.equal(heads[:, 11:], before[:, 11:])


@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 128, 8), (300, 128, 8), (5, 6, 2), (2, 384, 6)])
def test_routing(device, tokens, experts, top_k, renormalizes):
    hidden, norm = random(tokens, 512, device=device), random_norm(512, device)
    weight = random(experts, 512, device=device, scale=0.05)
    weight[3] = weight[1]  # a tie
    x, ids, shares = route(hidden, norm, Router(weight, top_k, renormalizes))
    assert_rows(x, exact_norm(hidden, norm))
    exact = (x.double() @ weight.double().T).softmax(1)
    best = exact.topk(top_k).values
    assert (ids.sort().values.diff() > 0).all()
    torch.testing.assert_close(exact.gather(1, ids.long()), best, rtol=2**-5, atol=0)  # two logits under 8, rounded
    torch.testing.assert_close(shares.double(), best / best.sum(1, True) if renormalizes else best, rtol=2**-5, atol=0)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(
    ("weights", "height", "width", "activation"),
    [
        ("int4", 6144, 4096, None),
        ("fp8", 6144, 4096, None),
        ("fp8", 200, 584, "silu"),
        ("int8", 200, 584, "silu"),
        ("int4", 9984, 3584, "silu"),
    ],
)
def test_a_norm_in_front_of_a_product(device, tokens, weights, height, width, activation):
    height = height if device == "cuda" else 208
    dense = random(height, width, device=device, scale=0.02)
    weight = config_for(weights, dense.shape).quantize(dense)
    x = random(tokens, width, device=device) * torch.logspace(-2, 4, tokens, device=device, dtype=BF16)[:, None]
    norm, bias = random_norm(width, device), random(height, device=device)
    exact = exact_norm(x, norm) @ weight.dequantize().double().T + bias
    if activation:
        exact = torch.nn.functional.silu(exact[:, : height // 2]) * exact[:, height // 2 :]
    assert_rows(project(x, (Affine(weight, bias),), norm, activation), exact, 3)


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_add_to_the_residual(device, tokens):
    gate_up, down = (
        ng.quantize_weight(random(8, *shape, device=device, scale=0.05)) for shape in ((256, 256), (256, 128))
    )
    hidden, norm = random(tokens, 256, device=device), random_norm(256, device)
    router = Router(random(8, 256, device=device, scale=0.1), 2, True)
    x, ids, shares = route(hidden, norm, router)
    exact = hidden.double() + ng.moe(x, gate_up, down, ids, shares)
    assert_rows(add_experts(hidden, norm, Experts(router, gate_up, down, "silu")), exact, 2)
