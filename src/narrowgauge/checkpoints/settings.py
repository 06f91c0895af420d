"""What readers share: their interface, and the checks of a `quantization_config`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from ..gemm.checks import Weight

Settings = Mapping[str, Any]
Tensors = Mapping[str, torch.Tensor]


class Reader(Protocol):
    """It is made from the settings, and refuses a variant that it cannot read."""

    KEYS: tuple[str, ...]  # all that a layer may hold, besides its bias

    def read(self, tensors: Tensors, shape: torch.Size, names: Sequence[str]) -> Weight:
        """`shape` is `[out, in]`, and `names` are the layer's in the checkpoint and in the model."""


def choice(settings: Settings, owner: str, name: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(one) and value == one for one in allowed):
        raise ValueError(f"{owner}'s {name} is {value!r}; it must be {' or '.join(map(repr, allowed))}")
    return value


def group_size(value: Any, owner: str) -> int | None:
    """-1 is per channel."""
    if type(value) is not int or (value < 1 and value != -1):
        raise ValueError(f"{owner}'s group_size is {value!r}; it must be a positive whole number, or -1")
    return None if value == -1 else value
