"""Random experts and routings, and their layer as a float64 formula that shares no code with the library."""

import torch
from fp8_oracle import E4M3, E5M2, E8M0, TILES, random_fp8, values_of
from linear_oracle import finish, randn, random_weight

import narrowgauge as ng

WEIGHTS = {
    "int4": {},
    "int4-zeros": {"group_size": 32, "zeros": True},
    "int4-act-order": {"group_size": 64, "act_order": True},
    "int8": {"bits": 8, "group_size": None},
    "fp8": {"block": TILES, "dtype": E4M3},
    "fp8-rows": {"block": (1, None), "dtype": E5M2, "scales": E8M0},
}


def random_experts(kind, experts, n, k, device, dtype=torch.bfloat16, seed=0):
    """The weight, and its values in float64."""
    if kind.startswith("fp8"):
        weight = random_fp8(experts, n, k, device=device, seed=seed, **WEIGHTS[kind])
        weight = ng.FP8Tensor(weight.data, (weight.scales.float() / 8).to(weight.scales.dtype), weight.block)
        return weight.prepare(), values_of(weight)
    scales = torch.bfloat16 if dtype == torch.float32 else dtype
    flat, dense = random_weight(experts * n, k, device, dtype=scales, seed=seed, **WEIGHTS[kind])
    planes = [None if plane is None else plane.unflatten(0, (experts, n)) for plane in flat.to_codes()]
    return ng.IntWeight.from_codes(*planes, flat.bits, flat.group_size, flat.group_index), dense.view(experts, n, k)


def random_layer(kind, experts, hidden, inner, device, dtype=torch.bfloat16):
    """Both weights, and both their values."""
    first = random_experts(kind, experts, 2 * inner, hidden, device, dtype)
    return tuple(zip(first, random_experts(kind, experts, hidden, inner, device, dtype, seed=1), strict=True))


def random_routing(tokens, top_k, experts, device, seed=0):
    """Skewed, with repeats, and with ids of experts that are elsewhere."""
    draw = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    ids = (torch.rand(tokens, top_k, **draw).square() * (experts + 2)).long()
    return ids.masked_fill(ids == experts + 1, -1), randn(tokens, top_k, device=device, dtype=torch.float32, seed=seed)


def quantized(x):
    return values_of(ng.reference.quantize_fp8(x))


def dense_moe(x, dense, ids, weights, activation="silu", fp8=False):
    """With `fp8`, the first product's input is quantised."""
    rows = quantized(x) if fp8 else x.double()
    total = torch.zeros_like(rows)
    for expert, (gate_up, down) in enumerate(zip(*dense, strict=True)):
        (tokens,) = (ids == expert).any(1).nonzero(as_tuple=True)
        share = weights.double().where(ids == expert, 0).sum(1, keepdim=True)[tokens]
        total = total.index_add(0, tokens, share * (finish(rows[tokens] @ gate_up.T, None, activation, True) @ down.T))
    return total


def assert_rows(found, expected, error, sizes=None):
    """Each row may be off by `error` times its norm, or its size."""
    assert found.shape == expected.shape
    misses = (found.double() - expected).norm(dim=-1)
    allowed = error * (expected.norm(dim=-1) if sizes is None else sizes)
    assert (misses <= allowed).all(), f"off by {(misses / allowed).nan_to_num(0).max():.3g} of what is allowed"


def assert_moe(y, x, dense, ids, weights, activation="silu", fp8=False):
    """Rounding two weights and three results adds up to 0.8 eps. The inner rows in FP8 add 0.027, and their terms vary.

    Terms may cancel, so a row's size is that of its largest.
    """
    assert y.dtype == x.dtype
    terms = [dense_moe(x, dense, ids[:, [j]], weights[:, [j]], activation, fp8) for j in range(ids.shape[1])]
    error = 0.06 if fp8 else 2 * max(torch.finfo(x.dtype).eps, 2**-18)
    assert_rows(y, sum(terms), error, torch.stack(terms).norm(dim=(0, 2)))
