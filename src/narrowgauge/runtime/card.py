"""The facts about a GPU that launch settings depend on."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

REGISTERS = 65536  # per processor
RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each block
HANDOVER_BYTES = 768  # more, which Gluon may take to pass arguments to specialised warps


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # per processor

    @property
    def hopper(self) -> bool:
        return self.capability == 90

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the previous one ends (programmatic dependent launch)."""
        return self.capability >= 90


def current_index() -> int:
    return torch._C._cuda_getDevice()  # the public forms of these two cost a tenth of a call's host time


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def allocate(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """On the current device, as compiled PyTorch code does it: without the dispatcher."""
    return torch._C._dynamo.guards._empty_strided_cuda(shape, strides, dtype)  # type: ignore[attr-defined]


@cache
def card(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    if torch.version.hip or found.major < 8:
        raise ValueError(f"the GPU is a {found.name}; it must be an NVIDIA Ampere or newer (or use the CPU)")
    return Card(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_multiprocessor)


class OnDevice:
    """A plan, which runs with its tensors' device current."""

    _device: int
    _run: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        if current_index() == self._device:
            return self._run(*arguments)
        with torch.cuda.device(self._device):
            return self._run(*arguments)
