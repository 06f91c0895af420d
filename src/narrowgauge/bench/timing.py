"""One way of timing everything: back-to-back calls in a CUDA graph, on weights that are cold in L2."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

COLD_BYTES = 256 << 20
CALLS_PER_GRAPH = 24
REPLAYS = 7
TOLERANCE = 2**-6  # of a row's norm: two roundings to bf16, with room
Record = dict[str, Any]
Call = Callable[[], Any]


class Contender(NamedTuple):
    calls: Sequence[Call]  # the same work, each on its own copy of the weight
    expected: torch.Tensor
    tolerance: float  # of each row's norm


class Timing(NamedTuple):
    gpu_us: float
    host_us: float


def copies(nbytes: int) -> int:
    """How many copies of an operand push each other out of L2."""
    return max(2, min(64, -(-COLD_BYTES // nbytes)))


def _capture(calls: Sequence[Call], least: int) -> tuple[torch.cuda.CUDAGraph, int]:
    stream, graph, rounds = torch.cuda.Stream(), torch.cuda.CUDAGraph(), -(-least // len(calls))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:
            call()
        stream.synchronize()
        graph.capture_begin()  # torch.cuda.graph would collect garbage first, which takes longer than the timing
        for call in list(calls) * rounds:
            call()
        graph.capture_end()
    graph.replay()
    return graph, rounds * len(calls)


def gpu_us(sides: Sequence[Sequence[Call]], calls: int = CALLS_PER_GRAPH) -> list[float]:
    """Each side's median time per call. Sides take turns, in rotating order, because a card slows as it heats."""
    graphs = [_capture(side, calls) for side in sides]
    times: list[list[float]] = [[] for _ in sides]
    for replay in range(REPLAYS):
        for turn in range(len(sides)):
            side = (replay + turn) % len(sides)
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graphs[side][0].replay()  # brings this side's code back into the caches
            torch.cuda.synchronize()
            start.record()
            graphs[side][0].replay()
            end.record()
            end.synchronize()
            times[side].append(1e3 * start.elapsed_time(end) / graphs[side][1])
    return [statistics.median(side) for side in times]


def host_us(call: Callable[[], object], count: int = 20) -> float:
    """The median time that one eager call takes to queue."""
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - start) * 1e6 / count)
    return statistics.median(times)


def row_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst row's relative error."""
    return ((result.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max().item()


def race(contenders: dict[str, Contender]) -> dict[str, Timing]:
    """Check every contender's result, then time them all."""
    for name, side in contenders.items():
        error = row_error(side.calls[0](), side.expected)
        if not error <= side.tolerance:
            raise ArithmeticError(f"{name} is wrong: a row's relative error is {error:.3g}")
    times = gpu_us([side.calls for side in contenders.values()])
    return {
        name: Timing(time, host_us(side.calls[0])) for (name, side), time in zip(contenders.items(), times, strict=True)
    }


def against_best(timings: dict[str, Timing], floor_us: float, error: float) -> Record:
    ours = timings.pop("ours")
    best = min(timings, key=lambda name: timings[name].gpu_us, default=None)
    return {
        "us": ours.gpu_us,
        "of_floor": floor_us / ours.gpu_us,
        "peer": best,
        "peer_us": best and timings[best].gpu_us,
        "speedup": best and timings[best].gpu_us / ours.gpu_us,
        "error_ppm": round(1e6 * error),
        "host_us": ours.host_us,
        "peers_us": {name: round(timing.gpu_us, 2) for name, timing in timings.items()},
    }
