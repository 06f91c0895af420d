"""The benchmarks of `split_quantize` and `GroupedLinear`."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F

from ..nn.grouped import GroupedLinear
from ..quantize.split.api import split_quantize
from .ceilings import Ceilings
from .fp8 import FP8_RATE
from .fp8_cases import Case
from .timing import Record, Timing, against_best, gpu_us, host_us

SPLITS = [*((32768, 7168, experts) for experts in (8, 64, 256)), (4096, 2048, 256)]
LAYERS = [
    Case("grouped", 1024, 4096, 7168, 32),
    Case("skewed", 1024, 4096, 7168, 32),
    Case("skewed", 500, 1536, 2048, 128),
]


def _counts(case: Case) -> list[int]:
    """They sum to the rows exactly."""
    counts = case.counts
    counts[counts.index(max(counts))] += case.rows * case.groups - sum(counts)
    return counts


def _relative(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found.float() - expected).norm() / expected.float().norm()).item()


def _wall_us(call: Callable[[], object], count: int = 200) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / count


def splitting(rows: int, width: int, experts: int, ceilings: Ceilings) -> Record:
    x, listed = (
        torch.randn(rows, width, dtype=torch.bfloat16, device="cuda"),
        _counts(Case("skewed", rows // experts, 0, 0, experts)),
    )
    calls = {
        "tensor": partial(split_quantize, x, torch.tensor(listed, device="cuda")),
        "list": partial(split_quantize, x, listed),
    }
    error = _relative(torch.cat([e.columnwise.dequantize().T for e in calls["list"]() if e.columnwise]), x)
    times = dict(zip(calls, gpu_us([[call] for call in calls.values()]), strict=True))
    nbytes, hosts = 2 * x.nbytes + x.numel() // 16, {name: host_us(call) for name, call in calls.items()}
    record = against_best(
        {"ours": Timing(max(times.values()), max(hosts.values()))}, ceilings.floor_us(nbytes, 0), error
    )
    walls = {name: _wall_us(call) for name, call in calls.items()}
    details = {
        f"{kind}_by_splits": {name: round(us, 1) for name, us in found.items()}
        for kind, found in (("gpu_us", times), ("host_us", hosts), ("wall_us", walls))
    }
    return record | details | {"rate": {"terabytes_per_second": round(nbytes / record["us"] / 1e6, 2)}}


def training(case: Case, frozen: bool, ceilings: Ceilings) -> Record:
    """Forward and both gradients, against PyTorch's grouped product in bf16."""
    layer = GroupedLinear(case.groups, case.width, case.height, device="cuda", dtype=torch.bfloat16)
    splits = torch.tensor(_counts(case), dtype=torch.int32, device="cuda")
    x, upstream = (
        layer.weight.new_empty(case.rows * case.groups, size).normal_() for size in (case.width, case.height)
    )
    ends = splits.cumsum(0, dtype=torch.int32)
    forwards = {"ours": lambda x: layer(x, splits), "bf16": lambda x: F.grouped_mm(x, layer.weight.mT, offs=ends)}

    def passes(name: str) -> tuple[torch.Tensor, ...]:
        rows = x.detach().requires_grad_()
        return torch.autograd.grad(forwards[name](rows), (rows, layer.weight), upstream)

    def kept_bytes(name: str) -> int:
        before = torch.cuda.memory_allocated()
        y = forwards[name](x.clone())
        return torch.cuda.memory_allocated() - before - y.nbytes

    with layer.frozen_weights() if frozen else nullcontext():
        error = max(_relative(ours[-1], plain[-1]) for ours, plain in zip(passes("ours"), passes("bf16"), strict=True))
        sides = [partial(passes, name) for name in forwards]
        times = zip(forwards, sides, gpu_us([[side] for side in sides], calls=3), strict=True)
        timings = {name: Timing(us, host_us(side, 2)) for name, side, us in times}
        kept = kept_bytes("ours") / kept_bytes("bf16")
    floor = ceilings.floor_us(0, round(6 * x.numel() * case.height / FP8_RATE))
    return against_best(timings, floor, error) | {"memory": {"saved_for_backward": round(kept, 3)}}


def suites() -> dict[str, Callable[[Ceilings], Record]]:
    return {
        **{
            f"split-{rows}x{width}-{experts}": partial(splitting, rows, width, experts)
            for rows, width, experts in SPLITS
        },
        **{
            f"{'frozen' if frozen else 'train'}-{case.name}": partial(training, case, frozen)
            for case in LAYERS
            for frozen in (False, True)
        },
    }
