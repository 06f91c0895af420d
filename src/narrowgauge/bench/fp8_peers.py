"""How each rival of the FP8 products is given the same codes and scales. Padding them is not timed."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..formats.fp8_tensor import FP8Tensor
from ..quantize.fp8.api import quantize_fp8
from ..runtime.sizes import ceil_div
from .fp8_cases import Case, Data
from .timing import Call


class Peer(NamedTuple):
    name: str
    calls: list[Call]
    real_rows: Callable[[torch.Tensor], torch.Tensor] = lambda result: result


def versions() -> dict[str, str]:
    return (
        {"sgl-deep-gemm": importlib.metadata.version("sgl-deep-gemm")} if importlib.util.find_spec("deep_gemm") else {}
    )


def peers(case: Case, data: Data) -> Iterator[Peer]:
    if case.op == "batched":
        x = data.a.dequantize(torch.bfloat16)
        yield Peer("bf16", [partial(torch.bmm, x, w.dequantize(torch.bfloat16).mT) for w in data.weights])
        return
    if case.groups == 1 and case.width % 512 == 0:
        padded = _inputs(case, F.pad(data.x, (0, 0, 0, -case.rows % 4)))
        yield Peer("cublas", [partial(_cublas, padded, w) for w in data.weights], lambda result: result[: case.rows])
    if versions():
        import deep_gemm

        deep_gemm.set_pdl(True)
        yield _dense(deep_gemm, _inputs(case, data.x), data) if case.groups == 1 else _grouped(deep_gemm, case, data)


def _inputs(case: Case, x: torch.Tensor) -> Callable[[], FP8Tensor]:
    """From 16-bit input the peers get our quantiser, which is a single fused kernel."""
    a = quantize_fp8(x)
    return partial(quantize_fp8, x) if case.op == "linear" else lambda: a


def _cublas(inputs: Callable[[], FP8Tensor], w: FP8Tensor) -> torch.Tensor:
    a = inputs()
    return torch._scaled_mm(a.data, w.data.T, scale_a=a.scales, scale_b=w.scales.T, out_dtype=torch.bfloat16)


def _dense(deep_gemm: Any, inputs: Callable[[], FP8Tensor], data: Data) -> Peer:
    out = data.x.new_empty(len(data.x), data.weights[0].shape[0])

    def call(w: FP8Tensor) -> torch.Tensor:
        a = inputs()
        deep_gemm.fp8_gemm_nt((a.data, a.scales), (w.data, w.scales), out, compiled_dims="nk")
        return out

    return Peer("deepgemm", [partial(call, w) for w in data.weights])


def _grouped(deep_gemm: Any, case: Case, data: Data) -> Peer:
    """Its masked layout if each group fits in one tile, and else its contiguous one, padded to 128 rows a group."""
    masked = max(case.counts) < 128
    sizes = [128 if masked else 128 * ceil_div(count, 128) for count in case.counts]
    real = torch.cat([torch.arange(size) < count for size, count in zip(sizes, case.counts, strict=True)]).cuda()
    padded = data.x.new_zeros(len(real), case.width)
    padded[real] = data.x
    a = quantize_fp8(padded.view(case.groups, 128, -1) if masked else padded)
    out = padded.new_zeros(*a.shape[:-1], case.height)
    groups = torch.repeat_interleave(torch.tensor(sizes, device="cuda")).int().masked_fill(~real, -1)

    def call(w: FP8Tensor) -> torch.Tensor:
        operands = (a.data, a.scales), (w.data, w.scales), out
        if masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(*operands, data.counts, case.rows)
        else:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, groups)
        return out

    return Peer("deepgemm", [partial(call, w) for w in data.weights], lambda result: result.flatten(0, -2)[real])
