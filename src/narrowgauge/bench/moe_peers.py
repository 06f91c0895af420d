"""The rivals of `moe`: DeepGEMM's and Humming's grouped products, joined by compiled PyTorch.

They get our sort, which is faster than a compiled one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_weight import IntWeight
from ..gemm.checks import Weight
from ..moe.checks import Routing
from ..moe.routing import sort
from ..runtime.sizes import ceil_div
from . import fp8_peers, linear_peers

Tensor = torch.Tensor
Pipeline = Callable[[Tensor, Tensor], Tensor]  # from the ids and their weights
compiled = partial(torch.compile, dynamic=False)


def pipelines(x: Tensor, gate_up: Weight, down: Weight, top_k: int) -> dict[str, Pipeline]:
    torch.compiler.reset()
    if isinstance(gate_up, FP8Tensor) and isinstance(down, FP8Tensor) and fp8_peers.versions():
        layouts = ("padded", "masked") if len(x) <= 256 else ("padded",)
        return {f"deepgemm-{name}": _deep_gemm(x, gate_up, down, top_k, name == "masked") for name in layouts}
    if isinstance(gate_up, IntWeight) and isinstance(down, IntWeight) and linear_peers.versions():
        layers = _humming_layer(gate_up), _humming_layer(down)
        return {"humming-indexed": _indexed(x, layers, top_k), "humming-sorted": _sorted(x, layers, top_k)}
    return {}


def _routing(ids: Tensor, experts: int) -> Routing:
    return Routing.of(sort(ids, experts), ids, experts)


def _places(routing: Routing, ids: Tensor, sizes: Tensor, spare: int) -> Tensor:
    """Each slot's row if experts have these `sizes`. Those of other GPUs go to a `spare` one."""
    gaps = sizes - routing.splits
    return (routing.rows + (gaps.cumsum(0) - gaps)[ids.clamp(max=len(sizes) - 1)]).where(routing.rows >= 0, spare)


def _owners(sizes: Tensor, rows: Tensor) -> Tensor:
    owners = torch.bucketize(rows, sizes.cumsum(0), right=True)
    return owners.where(owners < len(sizes), -1).int()


def _gated(sums: Tensor) -> Tensor:
    gate, up = sums.float().chunk(2, -1)
    return (F.silu(gate) * up).to(sums.dtype)


def _combined(y: Tensor, places: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    return (y.flatten(0, -2)[places] * shares[..., None]).where(rows[..., None] >= 0, 0).sum(1).to(y.dtype)


def _scatter_fp8(values: Tensor, places: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Into `[matrices, rows, in]` as bytes, and `[matrices, blocks, rows]`."""
    blocks = values.float().unflatten(-1, (-1, 128))
    sizes = blocks.abs().amax(-1).clamp(min=1e-20) / 448
    matrix, row = places // codes.shape[1], places % codes.shape[1]
    codes[matrix, row] = (blocks / sizes[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).flatten(-2)
    scales[matrix, :, row] = sizes


def _deep_gemm(x: Tensor, gate_up: FP8Tensor, down: FP8Tensor, top_k: int, masked: bool) -> Pipeline:
    import deep_gemm

    deep_gemm.set_pdl(True)
    experts, slots = down.shape[0], len(x) * top_k
    height = 128 * (ceil_div(len(x), 128) if masked else (slots + 127 * min(slots, experts)) // 128 + 1)
    shape, used = (experts + 1, height) if masked else (1, height), slice(experts) if masked else 0
    codes = [x.new_zeros(*shape, w.shape[2], dtype=torch.uint8) for w in (gate_up, down)]
    scales = [x.new_ones(shape[0], w.shape[2] // 128, height, dtype=torch.float32) for w in (gate_up, down)]
    sums = [x.new_zeros(*shape, w.shape[1]) for w in (gate_up, down)]

    @compiled
    def prepare(x: Tensor, ids: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        sizes = torch.full_like(routing.splits, height) if masked else (routing.splits + 127) // 128 * 128
        places = _places(routing, ids, sizes, shape[0] * height - 1)
        _scatter_fp8(x[:, None], places, codes[0], scales[0])
        return places, routing.splits if masked else _owners(sizes, torch.arange(height, device=x.device))

    @compiled
    def activate(places: Tensor) -> None:
        _scatter_fp8(_gated(sums[0].flatten(0, 1)[places]), places, codes[1], scales[1])

    def multiply(index: int, w: FP8Tensor, layout: Tensor) -> None:
        a = codes[index].view(w.dtype)[used], scales[index].mT[used]
        if masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(
                a, (w.data, w.scales), sums[index][used], layout, ceil_div(slots, experts)
            )
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, (w.data, w.scales), sums[index][used], layout)

    combine = compiled(_combined)

    def run(ids: Tensor, shares: Tensor) -> Tensor:
        routing = _routing(ids, experts)
        places, layout = prepare(x, ids, routing)
        multiply(0, gate_up, layout)
        activate(places)
        multiply(1, down, layout)
        return combine(sums[1], places, routing.rows, shares)

    return run


def _humming_layer(weight: IntWeight) -> Any:
    from humming.layer import HummingLayer

    (experts, height, width), (codes, scales, _) = weight.shape, weight.to_codes()
    with torch.device("cuda"):
        scheme = {"dtype": "int4", "group_size": weight.group_size}
        layer = HummingLayer(height, width, scheme, num_experts=experts, torch_dtype=weight.dtype)
    layer.load_from_tensors(
        {"weight": (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32), "weight_scale": scales}
    )
    layer.transform()
    return layer


def _tuned(layer: Any, kind: str, slots: int) -> partial[Tensor]:
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(layer.humming_config, shape_m=slots, gemm_type=kind)
    return partial(layer, compute_config={"gemm_type": kind}, tuning_config=tuning, use_pdl=True)


def _indexed(x: Tensor, layers: tuple[Any, Any], top_k: int) -> Pipeline:
    """The products gather and scatter by lists of slots, padded to their tiles."""
    experts, slots = layers[0].num_experts, len(x) * top_k
    first, second = (_tuned(layer, "indexed", slots) for layer in layers)
    tiles = [product.keywords["tuning_config"]["block_shape"][0] for product in (first, second)]
    order, activate, combine = (
        torch.arange(slots, device=x.device).view(-1, top_k),
        compiled(_gated),
        compiled(_combined),
    )

    @compiled
    def listed(ids: Tensor, routing: Routing, tile: int) -> dict[str, Tensor]:
        sizes, most = (routing.splits + tile - 1) // tile * tile, ceil_div(slots, tile) + min(slots, experts) + 1
        padded = routing.splits.new_full((most * tile,), slots)
        padded[_places(routing, ids, sizes, most * tile - 1)] = order.int()
        owners = _owners(sizes, tile * torch.arange(most, device=x.device))
        return {"sorted_ids": padded, "expert_ids": owners, "num_tokens_padded": sizes.sum().int()}

    def run(ids: Tensor, shares: Tensor) -> Tensor:
        routing = _routing(ids, experts)
        lists = {tile: listed(ids, routing, tile) for tile in set(tiles)}
        y = second(activate(first(x, top_k=top_k, **lists[tiles[0]])), **lists[tiles[1]])
        return combine(y, order, routing.rows, shares)

    return run


def _sorted(x: Tensor, layers: tuple[Any, Any], top_k: int) -> Pipeline:
    first, second = (_tuned(layer, "grouped_contiguous", len(x) * top_k) for layer in layers)
    activate, combine = compiled(_gated), compiled(_combined)

    @compiled
    def prepare(x: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return x[routing.slots // top_k], F.pad(routing.splits.cumsum(0), (1, 0))

    def run(ids: Tensor, shares: Tensor) -> Tensor:
        routing = _routing(ids, layers[0].num_experts)
        rows, offsets = prepare(x, routing)
        y = second(activate(first(rows, expert_layout=offsets)), expert_layout=offsets)
        return combine(y, routing.rows, routing.rows, shares)

    return run
