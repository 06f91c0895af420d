"""How each rival of `linear` is given the same weight."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from ..formats.int_weight import IntWeight
from .timing import TOLERANCE, copies

DENSE = "cublas-dense"


class Peer(NamedTuple):
    name: str
    layers: list[Callable[[torch.Tensor], torch.Tensor]]  # one for each copy of the weight
    tolerance: float = TOLERANCE
    most_rows: int = 1 << 30


def versions() -> dict[str, str]:
    return {"humming": importlib.metadata.version("humming-kernels")} if importlib.util.find_spec("humming") else {}


def peers(weight: IntWeight) -> Iterator[Peer]:
    dense = weight.dequantize(weight.dtype)
    yield Peer(DENSE, [partial(torch.mm, mat2=dense.clone().T) for _ in range(copies(dense.nbytes))])
    n, k = weight.shape
    if weight.bits == 4 and weight.dtype == torch.bfloat16 and n % 8 == 0 and k % 128 == 0:
        yield _tinygemm(weight)
    if versions() and n % 128 == 0 and k % 128 == 0:
        yield from _humming(weight, dense)


def _tinygemm(weight: IntWeight) -> Peer:
    (codes, scales, _), k = weight.to_codes(), weight.shape[1]
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    scales = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()

    def layer(packed: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm(x, packed, k // len(scales), scales)

    layers = [partial(layer, packed.clone(), scales.clone()) for _ in range(copies(weight.nbytes))]
    return Peer("tinygemm", [*layers], most_rows=32)  # it is a matrix-vector kernel


def _humming(weight: IntWeight, dense: torch.Tensor) -> Iterator[Peer]:
    from humming.layer import HummingLayer

    layers = []
    for _ in range(copies(weight.nbytes)):
        scheme = {"dtype": f"int{weight.bits}", "group_size": weight.group_size or 0}
        with torch.device("cuda"):
            layer = HummingLayer(
                shape_n=len(dense), shape_k=dense.shape[1], weight_config=scheme, torch_dtype=dense.dtype
            )
        layer.load_from_unquantized(dense)
        layer.transform()
        layers.append(layer)
    tolerance = 3 / (1 << weight.bits) + TOLERANCE  # it quantises the weight again, in its own way
    for name, overlap in (("humming", False), ("humming+pdl", True)):
        yield Peer(name, [partial(layer, use_pdl=overlap) for layer in layers], tolerance)
