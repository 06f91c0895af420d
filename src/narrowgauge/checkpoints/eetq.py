"""EETQ: int8 with a scale for each row, stored in the order that its kernels read on Turing and later cards."""

from collections.abc import Sequence

import torch

from ..formats.int_format import FLOATS
from ..formats.int_weight import IntWeight
from ..formats.stored import fetch
from .settings import Settings, Tensors, choice

TILE = 64


class EETQ:
    KEYS: tuple[str, ...] = ("weight", "qweight", "weight_scales")

    def __init__(self, settings: Settings) -> None:
        choice(settings, "EETQ", "weights", ("int8",), "int8")
        choice(settings, "EETQ", "bits", (8,), 8)

    def read(self, tensors: Tensors, shape: torch.Size, names: Sequence[str]) -> IntWeight:
        rows, width = shape
        if rows % TILE or width % TILE:
            raise ValueError(f"weight is for a layer of {tuple(shape)}; with EETQ both must be multiples of {TILE}")
        # Only the size of this shape has a meaning, and the bytes are unsigned.
        stored = fetch(tensors, "qweight" if "qweight" in tensors else "weight", (width, rows), (torch.int8,))
        # Two rows take turns, a tile at a time. Each run of 16 holds columns 0, 8, 1, 9 and so on.
        order = stored.view(torch.uint8).view(rows // 2, width // TILE, 2, TILE // 16, 8, 2)
        codes = order.permute(0, 2, 1, 3, 5, 4).reshape(shape)
        return IntWeight.from_codes(codes, fetch(tensors, "weight_scales", (rows,), FLOATS)[:, None], None, 8, None)
