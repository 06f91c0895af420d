"""Memory through which the blocks of one launch pass partial results.

Each call takes its own from PyTorch's allocator, which already keeps streams and captured graphs apart. It is never
cleared, as that would cost a launch. Instead a flag counts as raised only while it holds `RAISED`, a random 63-bit
number that leftover data cannot be expected to contain, and whoever reads a raised flag lowers it.
"""

import secrets
from typing import NamedTuple

import torch

from . import card

RAISED = secrets.randbits(62) | 1 << 62


class Scratch(NamedTuple):
    floats: int  # a multiple of 4
    flags: int

    def allocate(self) -> tuple[torch.Tensor | None, tuple[int, int, int]]:
        """Memory on the current device, to hold until the launch is queued, and the kernel's three arguments."""
        floats, flags = self
        if not flags:
            return None, (0, 0, 0)
        memory = card.allocate((floats + 2 * flags,), (1,), torch.float32)
        address = memory.data_ptr()
        return memory, (address, address + 4 * floats, RAISED)
