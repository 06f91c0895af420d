"""GPTQ, as AutoGPTQ, GPTQModel, optimum and auto-round write it."""

import re
from collections.abc import Sequence

import torch

from ..formats import gptq
from ..formats.int_format import BITS, FLOATS, count_groups
from ..formats.int_weight import IntWeight
from ..formats.regroup import consecutive
from ..formats.stored import WORDS, IntScheme, fetch
from ..formats.words import pack_words, unpack_words
from .groups import int_weight
from .settings import Settings, Tensors, choice, group_size


class GPTQ:
    KEYS: tuple[str, ...] = gptq.KEYS

    def __init__(self, settings: Settings) -> None:
        choice(settings, "GPTQ", "is_marlin_format", (False,), False)
        choice(settings, "GPTQ", "pack_dtype", ("int32",), "int32")
        choice(settings, "GPTQ", "rotation", (None,))
        choice(settings, "GPTQ", "adapter", (None,))
        key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
        self.lowered = choice(settings, "GPTQ", key, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self.borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
        # Exceptions for the layers that match a pattern. Those marked "-:" are dense, which their tensors show.
        dynamic = (settings.get("dynamic") or {}).items()
        self.exceptions = [
            (re.compile(key.removeprefix("+:")), _scheme({**settings, **changes}))
            for key, changes in dynamic
            if not key.startswith("-:")
        ]
        self.scheme = _scheme(settings)

    def read(self, tensors: Tensors, shape: torch.Size, names: Sequence[str]) -> IntWeight:
        matches = (scheme for pattern, scheme in self.exceptions if any(map(pattern.match, names)))
        bits, size, act_order = next(matches, self.scheme)
        scales = fetch(tensors, "scales", (count_groups(shape[1], size), shape[0]), FLOATS)
        tensors = dict(tensors)
        if not act_order:
            tensors.setdefault("g_idx", consecutive(shape[1], size, scales.device))
        if self.lowered:
            tensors["qzeros"] = self._raised(fetch(tensors, "qzeros", (len(scales), None), WORDS), bits)
        plain, group_index = gptq.read_planes(tensors, IntScheme(shape, bits, size, False))
        return int_weight(plain, bits, size, group_index)

    def _raised(self, words: torch.Tensor, bits: int) -> torch.Tensor:
        """v1 stores each zero less 1. A zero of 0 wraps, and GPTQModel lets it borrow from the next in its word."""
        largest = (1 << bits) - 1
        if self.borrows:
            return (words.long() + 0xFFFFFFFF // largest).int()
        return pack_words(unpack_words(words, bits, 1, words.shape[1] * 32 // bits) + 1 & largest, bits, 1)


def _scheme(settings: Settings) -> tuple[int, int | None, bool]:
    size = group_size(settings.get("group_size", -1), "GPTQ")
    return choice(settings, "GPTQ", "bits", BITS), size, bool(settings.get("desc_act"))
