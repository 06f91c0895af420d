"""What the card can do at best, measured like everything else."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .timing import gpu_us

LAUNCH_US = 0.8  # the shortest kernel in a chain, on an H100
BLOCK = 8192


class Ceilings(NamedTuple):
    terabytes_per_second: float
    teraflops: float

    def floor_us(self, nbytes: int, flops: int) -> float:
        return max(nbytes / self.terabytes_per_second / 1e6, flops / self.teraflops / 1e6, LAUNCH_US)


@triton.jit
def _read(data: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(data + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


def measure() -> Ceilings:
    """Reading 1 GiB, and cuBLAS on 4096-square bf16 matrices."""
    data = torch.randint(1 << 30, (1 << 28,), dtype=torch.int32, device="cuda")
    sums = data.new_empty(len(data) // BLOCK)
    a, b = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    reading, multiplying = gpu_us([[lambda: _read[(len(sums),)](data, sums, BLOCK, num_warps=8)], [lambda: a @ b.T]])
    return Ceilings(data.nbytes / reading / 1e6, 2 * 4096**3 / multiplying / 1e6)
