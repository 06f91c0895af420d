"""The products that the FP8 kernels are timed on."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..formats.fp8_tensor import FP8Tensor
from ..quantize.fp8.api import quantize_fp8
from .timing import copies

DEEPSEEK = [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)]
EXPERTS = [(32, 8, 4096, 7168), (32, 1024, 4096, 7168), (128, 4, 1536, 2048), (128, 256, 1536, 2048)]
OTHERS = [(5120, 13824), (3072, 8192), (1280, 8192), (18944, 3584)]


@dataclass(frozen=True)
class Case:
    op: str  # "matmul", "linear", "batched", "grouped" or "skewed"
    rows: int  # of each group, on average
    height: int
    width: int
    groups: int = 1

    @property
    def name(self) -> str:
        return f"{self.op}-{self.rows}-" + f"{self.groups}x" * (self.groups > 1) + f"{self.height}x{self.width}"

    @property
    def counts(self) -> list[int]:
        """Skewed ones are log-normal, so that the busiest of 128 experts has about five times the mean."""
        if self.op != "skewed":
            return [self.rows] * self.groups
        draw = random.Random(0)
        shares = [draw.lognormvariate(0, 0.8) for _ in range(self.groups)]
        return [round(self.rows * self.groups * share / sum(shares)) for share in shares]


class Data(NamedTuple):
    x: torch.Tensor
    a: FP8Tensor
    weights: list[FP8Tensor]  # copies
    counts: torch.Tensor


def standard_cases() -> list[Case]:
    return [
        *(Case("matmul", rows, *shape) for rows in (1, 16, 128, 4096) for shape in DEEPSEEK),
        *(Case("linear", rows, *shape) for rows in (1, 16) for shape in DEEPSEEK),
        *(Case(op, rows, n, k, groups) for op in ("grouped", "skewed") for groups, rows, n, k in EXPERTS),
        *(Case("batched", rows, *shape, 128) for rows in (1, 16, 128) for shape in ((512, 128), (128, 512))),
        *(Case("matmul", rows, *shape) for rows in (5, 40, 200, 700, 3000) for shape in OTHERS),
    ]


def build(case: Case) -> Data:
    draw: dict[str, Any] = {"dtype": torch.bfloat16, "device": "cuda"}
    x = torch.randn(*((case.groups, case.rows) if case.op == "batched" else (sum(case.counts),)), case.width, **draw)
    dense = torch.randn(*(case.groups,) * (case.groups > 1), case.height, case.width, **draw)
    weights = [quantize_fp8(dense, block=(128, 128)) for _ in range(copies(dense.numel()))]
    return Data(x, quantize_fp8(x), weights, torch.tensor(case.counts, dtype=torch.int32, device="cuda"))
