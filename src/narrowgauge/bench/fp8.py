"""The benchmarks of the FP8 ops. Each yields one record for each case."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from ..formats.fp8_format import Block
from ..gemm.api import linear
from ..gemm.fp8.api import grouped_matmul, matmul
from ..quantize.fp8.api import quantize_fp8
from . import fp8_peers
from .ceilings import Ceilings
from .fp8_cases import Case, Data, build
from .timing import Call, Record, Timing, against_best, copies, gpu_us, host_us

FP8_RATE = 1.8  # block-scaled FP8 at its best, over cuBLAS's bf16
CHECKED_ROWS = 256
MOST_ERROR = 0.04  # rounding inputs to FP8 gives 0.027
QUANTIZED: dict[str, tuple[int, int, Block]] = {
    "quantize-4096x8192": (4096, 8192, (1, 128)),
    "quantize-32768x7168": (32768, 7168, (1, 128)),
    "quantize-tiles": (7168, 16384, (128, 128)),
    "quantize-rows": (16384, 7168, (1, None)),
    "quantize-whole": (16384, 7168, (None, None)),
}


def calls(case: Case, data: Data) -> list[Call]:
    if case.op == "linear":
        return [partial(linear, data.x, w) for w in data.weights]
    if case.op in ("matmul", "batched"):
        return [partial(matmul, data.a, w) for w in data.weights]
    return [partial(grouped_matmul, data.a, w, data.counts) for w in data.weights]


def error(result: torch.Tensor, case: Case, data: Data) -> float:
    """Relative, against a float64 product, on rows from all over. `linear` answers for its input before quantising."""
    total, weight = sum(case.counts), data.weights[0]
    rows = torch.arange(0, total, max(total // CHECKED_ROWS, 1), device="cuda")
    inputs = (data.x if case.op == "linear" else data.a.dequantize()).flatten(0, -2)[rows].double()
    owners = torch.repeat_interleave(data.counts)[rows]
    expected = torch.cat([
        inputs[owners == group] @ (weight[group] if case.groups > 1 else weight).dequantize().double().T
        for group in owners.unique().tolist()
    ])  # fmt: skip
    return ((result.flatten(0, -2)[rows] - expected).norm() / expected.norm()).item()


def against_peers(cases: Sequence[Case], ceilings: Ceilings) -> Iterator[Record]:
    for case in cases:
        data = build(case)
        sides = [fp8_peers.Peer("ours", calls(case, data)), *fp8_peers.peers(case, data)]
        errors = {side.name: error(side.real_rows(side.calls[0]()), case, data) for side in sides}
        for name, found in errors.items():
            if not found <= MOST_ERROR:
                raise ArithmeticError(f"{name} is wrong: its relative error is {found:.3g}")
        times = gpu_us([side.calls for side in sides])
        timings = {side.name: Timing(us, host_us(side.calls[0])) for side, us in zip(sides, times, strict=True)}
        rows, weights = sum(case.counts), sum(map(bool, case.counts)) * case.height * case.width
        nbytes = weights + rows * (case.width * (2 if case.op == "linear" else 1) + 2 * case.height)
        floor = ceilings.floor_us(nbytes, round(2 * rows * case.height * case.width / FP8_RATE))
        record = against_best(timings, floor, errors.pop("ours"))
        yield {"case": case.name} | record | {"peers_error_ppm": {name: round(1e6 * e) for name, e in errors.items()}}
        del data, sides
        torch.cuda.empty_cache()


def quantizing(names: Sequence[str], ceilings: Ceilings) -> Iterator[Record]:
    for name in names:
        rows, columns, block = QUANTIZED[name]
        x = torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")
        inputs = [x.clone() for _ in range(copies(x.nbytes))]
        results = [quantize_fp8(one, block=block) for one in inputs]

        def call(index: int) -> torch.Tensor:  # each result is kept, so that the next cannot overwrite it in L2
            results[index] = quantize_fp8(inputs[index], block=block)  # noqa: B023
            return results[index].data  # noqa: B023

        found = ((results[0].dequantize() - x).norm() / x.float().norm()).item()
        nbytes, (us,) = x.nbytes + results[0].nbytes, gpu_us([[partial(call, index) for index in range(len(inputs))]])
        record = against_best({"ours": Timing(us, host_us(partial(call, 0)))}, ceilings.floor_us(nbytes, 0), found)
        yield {"case": name} | record | {"rate": {"terabytes_per_second": round(nbytes / us / 1e6, 2)}}
