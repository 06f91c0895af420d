"""The benchmarks of `linear`. Each yields one record per shape, format and row count."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..formats.int_format import Planes
from ..formats.int_weight import IntWeight
from ..gemm import reference
from ..gemm.api import linear
from ..quantize.weights import quantize_weight
from . import linear_peers
from .ceilings import Ceilings
from .timing import TOLERANCE, Contender, copies, race

Record = dict[str, Any]
GROUP_SIZES = {4: 128, 8: None}


def _copies(weight: IntWeight) -> list[IntWeight]:
    return [
        IntWeight(Planes._make(None if plane is None else plane.clone() for plane in weight.packed), weight.form, None)
        for _ in range(copies(weight.nbytes))
    ]


def _ours(x: torch.Tensor, weights: list[IntWeight], **options: Any) -> Contender:
    calls = [partial(linear, x, weight, **options) for weight in weights]
    return Contender(calls, reference.linear(x, weights[0], **options), TOLERANCE)


def _bytes(x: torch.Tensor, weight: IntWeight, result: torch.Tensor, **options: Any) -> int:
    return x.nbytes + weight.nbytes + result.nbytes + sum(v.nbytes for v in options.values() if torch.is_tensor(v))


def against_peers(dense: torch.Tensor, bits: int, row_counts: Sequence[int], ceilings: Ceilings) -> Iterator[Record]:
    """The unquantised product counts as the peer only where there is no other."""
    n, k = dense.shape
    weight = quantize_weight(dense, bits=bits, group_size=GROUP_SIZES[bits])
    weights, peers = _copies(weight), list(linear_peers.peers(weight))
    for rows in row_counts:
        x = dense.new_empty(rows, k).normal_()
        ours = _ours(x, weights)
        rivals = {
            peer.name: Contender([partial(layer, x) for layer in peer.layers], ours.expected, peer.tolerance)
            for peer in peers
            if rows <= peer.most_rows
        }
        timings = race({"ours": ours, **rivals})
        quantised = [name for name in rivals if name != linear_peers.DENSE]
        best = min(quantised or rivals, key=lambda name: timings[name].gpu_us)
        us, floor = timings["ours"].gpu_us, ceilings.floor_us(_bytes(x, weight, ours.expected), 2 * rows * n * k)
        yield {
            "weights": f"int{bits}",
            "rows": rows,
            "out": n,
            "in": k,
            "us": us,
            "of_floor": floor / us,
            "peer": best,
            "peer_us": timings[best].gpu_us,
            "speedup": timings[best].gpu_us / us,
            "dense_us": timings[linear_peers.DENSE].gpu_us,
            "host_us": timings["ours"].host_us,
            "peer_host_us": timings[best].host_us,
        }


def cost_of_options(dense: torch.Tensor, bits: int, row_counts: Sequence[int], ceilings: Ceilings) -> Iterator[Record]:
    """Each option's time over the plain call's, once its extra bytes are paid for at the card's full rate."""
    n, k = dense.shape
    schemes: dict[str, dict[str, Any]] = {
        "plain": {"group_size": GROUP_SIZES[bits]},
        "zeros": {"group_size": GROUP_SIZES[bits], "symmetric": False},
        "groups_64": {"group_size": 64},
        "groups_32": {"group_size": 32},
    }
    weights = {name: _copies(quantize_weight(dense, bits=bits, **scheme)) for name, scheme in schemes.items()}
    for rows in row_counts:
        x, residual, bias = (dense.new_empty(shape).normal_() for shape in ((rows, k), (rows, n), (n,)))
        variants: dict[str, tuple[list[IntWeight], dict[str, Any]]] = {name: (weights[name], {}) for name in schemes}
        variants["epilogue"] = (
            weights["plain"],
            {"bias": bias, "activation": "gelu", "residual": residual, "post": "relu"},
        )
        variants["gated"] = weights["plain"], {"activation": "silu", "gated": True}
        contenders = {name: _ours(x, copies, **options) for name, (copies, options) in variants.items()}
        timings = race(contenders)
        nbytes = {
            name: _bytes(x, w[0], contenders[name].expected, **options) for name, (w, options) in variants.items()
        }
        plain = timings.pop("plain").gpu_us
        yield {"weights": f"int{bits}", "rows": rows, "out": n, "in": k, "us": plain} | {
            name: timing.gpu_us / (plain + max(nbytes[name] - nbytes["plain"], 0) / ceilings.terabytes_per_second / 1e6)
            for name, timing in timings.items()
        }
