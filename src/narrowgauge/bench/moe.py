"""The benchmark of `moe`."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ..formats.int_weight import IntWeight
from ..gemm.checks import Weight
from ..moe import reference
from ..moe.api import moe
from ..quantize.fp8.api import quantize_fp8
from . import moe_peers
from .ceilings import Ceilings
from .fp8 import FP8_RATE
from .timing import Record, Timing, against_best, gpu_us, host_us

CHECKED_TOKENS = 4
MOST_ERROR = 0.07  # rounding both products' inputs to FP8 gives 0.045


class Model(NamedTuple):
    experts: int  # on this GPU
    routed: int  # on all
    top_k: int
    hidden: int
    inner: int


MODELS = {
    "qwen3": (Model(128, 128, 8, 2048, 768), (1, 4, 16, 64, 256, 1024, 4096)),
    "deepseek": (Model(32, 256, 8, 7168, 2048), (16, 256, 4096)),
    "mixtral": (Model(8, 8, 2, 4096, 14336), (1, 64, 4096)),
}


def random_experts(weights: str, experts: int, height: int, width: int) -> Weight:
    if weights == "fp8":
        dense = torch.randn(experts, height, width, dtype=torch.bfloat16, device="cuda").mul_(width**-0.5)
        return quantize_fp8(dense, block=(128, 128))
    codes = torch.randint(1, 16, (experts, height, width), dtype=torch.uint8, device="cuda")
    return IntWeight.from_codes(codes, ((1 + torch.rand_like(codes[..., ::128].float())) * width**-0.5 / 6).bfloat16())


def random_routings(model: Model, tokens: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each call has its own, so that few tokens do not find their experts in L2."""
    scores = torch.randn(24 if tokens <= 16 else 4, tokens, model.routed, device="cuda")
    return [(chosen.indices, chosen.values.softmax(1)) for chosen in (one.topk(model.top_k) for one in scores)]


def _floor_us(model: Model, gate_up: Weight, down: Weight, ids: torch.Tensor, ceilings: Ceilings) -> float:
    local, weights = ids[ids < model.experts], (gate_up.nbytes + down.nbytes) // model.experts
    flops = 6 * len(local) * model.hidden * model.inner / (1 if isinstance(down, IntWeight) else FP8_RATE)
    return ceilings.floor_us(len(local.unique()) * weights + 4 * len(ids) * model.hidden, round(flops))


def against_peers(model: Model, weights: str, tokens: int, ceilings: Ceilings) -> Record:
    gate_up = random_experts(weights, model.experts, 2 * model.inner, model.hidden)
    down = random_experts(weights, model.experts, model.hidden, model.inner)
    x, routings = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device="cuda"), random_routings(model, tokens)
    layers: dict[str, Any] = {"ours": lambda ids, shares: moe(x, gate_up, down, ids, shares)}
    layers |= moe_peers.pipelines(x, gate_up, down, model.top_k)
    (ids, shares), checked = routings[0], (routings[0][0] < model.experts).any(1).nonzero()[:CHECKED_TOKENS, 0]
    expected, errors = reference.moe(x[checked], gate_up, down, ids[checked], shares[checked]).float(), {}
    for name, layer in layers.items():
        y = layer(ids, shares)
        errors[name] = ((y[checked] - expected).norm() / expected.norm()).item() if y.isfinite().all() else torch.inf
    for name, error in errors.items():
        if not error <= MOST_ERROR:
            raise ArithmeticError(f"{name} is wrong: its relative error is {error:.3g}")
    sides = [[partial(layer, *routing) for routing in routings] for layer in layers.values()]
    times = zip(layers, sides, gpu_us(sides, calls=1), strict=True)
    floor = statistics.mean(_floor_us(model, gate_up, down, ids, ceilings) for ids, _ in routings)
    return against_best({name: Timing(us, host_us(side[0], 4)) for name, side, us in times}, floor, errors["ours"])


def suites() -> dict[str, Callable[[Ceilings], Record]]:
    return {
        f"{name}-{weights}-{tokens}": partial(against_peers, model, weights, tokens)
        for name, (model, sizes) in MODELS.items()
        for weights in ("fp8", "int4")
        for tokens in sizes
    }
