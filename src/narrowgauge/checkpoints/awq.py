"""AWQ's GEMM layout. Codes and zeros are both packed along the rows, in an interleaved order."""

from collections.abc import Sequence

import torch

from ..formats.gptq import unless_symmetric
from ..formats.int_format import FLOATS, Planes, count_groups
from ..formats.int_weight import IntWeight
from ..formats.stored import WORDS, fetch
from ..formats.words import count_words, unpack_words
from .groups import int_weight
from .settings import Settings, Tensors, choice, group_size


class AWQ:
    KEYS: tuple[str, ...] = ("qweight", "qzeros", "scales")

    def __init__(self, settings: Settings) -> None:
        for key in ("version", "format", "checkpoint_format"):
            choice(settings, "AWQ", key, ("gemm",), "gemm")
        if settings.get("backend") == "llm-awq":
            raise ValueError("AWQ's backend is 'llm-awq'; it must be one with the 'gemm' layout")
        # The second names are those of quant_config.json.
        choice(settings, "AWQ", "bits", (4,), settings.get("w_bit", 4))
        self.size = group_size(settings.get("group_size", settings.get("q_group_size", 128)), "AWQ")
        self.has_zeros = settings.get("zero_point", True)

    def read(self, tensors: Tensors, shape: torch.Size, names: Sequence[str]) -> IntWeight:
        rows, groups = shape[0], count_groups(shape[1], self.size)
        codes, zeros = _fields(tensors, "qweight", shape[1], rows), None
        if self.has_zeros or "qzeros" in tensors:
            zeros = unless_symmetric(_fields(tensors, "qzeros", groups, rows), 4)
        return int_weight(Planes(codes, fetch(tensors, "scales", (groups, rows), FLOATS).T, zeros), 4, self.size)


def _fields(tensors: Tensors, name: str, lines: int, rows: int) -> torch.Tensor:
    """A word holds rows 0, 2, 4, 6 and then 1, 3, 5, 7."""
    words = fetch(tensors, name, (lines, count_words(rows, 4)), WORDS)
    fields = unpack_words(words, 4, 1, 8 * words.shape[1])
    return fields.view(lines, -1, 2, 4).mT.flatten(1)[:, :rows].T
