"""Each FP8 kernel's arguments, for tensors that it can address. Those are [group, row, column]."""

from typing import Any, NamedTuple

import torch

from ...device.arguments import Groups, Target, View, Work
from ...device.describe import routed_gather, routed_groups, view
from ...device.epilogue import Finish
from ...formats.fp8_format import BLOCK, Block
from ...formats.routed import Routed
from ...formats.split_tensor import ALIGNMENT
from ...runtime import card as cards
from ...runtime.binding import Bound, ByteMap, Number, address, integer, real, stride
from ...runtime.launch import Scalar
from ...runtime.scratch import Scratch
from ...runtime.sizes import ceil_div
from ...runtime.strides import is_aligned, live_strides
from ..epilogue import Epilogue
from ..settings import FewRows
from . import config
from .kernels.few_rows import few_rows_fp8
from .kernels.operands import Operand
from .kernels.tiled import tiled_fp8
from .settings import Formats, Problem, Shape

Optional = torch.Tensor | None
NAMES = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e8m0fnu: "e8m0",
    torch.uint8: "e8m0",
}


class Tensors(NamedTuple):
    """Those of a launch."""

    x: torch.Tensor
    x_scales: Optional
    w: torch.Tensor
    w_scales: torch.Tensor
    counts: Optional
    bias: Optional
    residual: Optional
    out: torch.Tensor


class Side(NamedTuple):
    codes: torch.Tensor
    scales: Optional
    block: Block


class Rows(NamedTuple):
    """How the groups divide the product."""

    counts: Optional
    packed: bool
    routed: Routed | None
    depth: int | None  # the sum of the counts, at most, if they run along K
    makes_room: bool  # for the next kernel, which then runs beside this one


class Sink(NamedTuple):
    out: torch.Tensor
    bias: Optional
    residual: Optional
    bias_rows: bool  # whether each row has its own, and not each group
    epilogue: Epilogue
    zero_unused: bool


def _wide(value: int, multiple: int) -> Number:
    return Number(Scalar("i64", multiple), value)


def _byte_strides(codes: torch.Tensor) -> list[int]:
    return [step * codes.itemsize for step in live_strides(codes)[:2]]


def _operand(name: str, side: Side, gather: Any = ()) -> Operand:
    strides, scales = _byte_strides(side.codes), ()
    if side.scales is not None:
        dtype, steps = side.scales.dtype, [0, *live_strides(side.scales)][-3:]
        start = address(f"{name}_scales", torch.uint8 if dtype.itemsize == 1 else dtype)
        scales = View(start, tuple(stride(step, dtype.itemsize, 1) for step in steps))  # type: ignore[assignment]
    codes = View(address(name, torch.uint8, True), (_wide(strides[0], 16), _wide(strides[1], 16)))
    shift = 7 if side.block[0] == BLOCK else 0  # a lone block has a stride of 0
    return Operand(codes, scales, integer(shift), integer(side.codes.shape[1]), integer(int(strides[0] > 0)), gather)


def _maps(name: str, codes: torch.Tensor, box: int, ragged: bool) -> tuple[ByteMap, ...]:
    (groups, rows, columns), strides = codes.shape, _byte_strides(codes)
    sizes, steps = (groups if strides[0] else 1, rows, columns * codes.itemsize), (strides[0] or 16, strides[1] or 16)
    if ragged:
        sizes, steps = (ceil_div(columns, ALIGNMENT), rows, BLOCK), (ALIGNMENT, steps[1])
    return tuple(ByteMap(name, sizes, steps, (1, height, 128)) for height in (box, rows % box or box))


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in live_strides(tensor)[:2])


def _has_dense_scales(side: Side) -> bool:
    scales = side.scales
    return scales is not None and scales.dtype == torch.float32 and side.block[0] == 1 and is_aligned(scales.mT)


def _target(out: torch.Tensor, bias: Optional, residual: Optional, height: int, halves: int, aligned: bool) -> Target:
    multiple, fields = 8 if aligned else 1, []
    for name, tensor in (("out", out), ("bias", bias), ("residual", residual)):
        name, tensor = ("out", out) if tensor is None else (name, tensor)
        fields += [address(name, tensor.dtype, aligned), _wide(live_strides(tensor)[1], multiple)]
    return Target(*fields, (), integer(ceil_div(height, halves), multiple), integer(height, multiple))  # type: ignore[call-arg]


def _groups(division: Rows, shape: Shape) -> Groups:
    if division.routed:
        return routed_groups(division.routed)
    counts, number = view("counts", division.counts), integer(shape.groups)
    if division.depth is None:
        return Groups(counts, number, integer(shape.rows), fresh=integer(1))
    return Groups((), number, integer(shape.rows), (), Groups(counts, number, integer(division.depth)), integer(1))


def bind(
    device: int, x: Side, w: Side, settled: bool, division: Rows, sink: Sink, eps: float | None
) -> tuple[Bound, bool]:
    """The launch, and whether it can zero the unused rows itself. With an `eps`, x's scales are an RMSNorm's gains."""
    out, bias, residual, bias_rows, epilogue, zero_unused = sink
    card, rows, (_, height, width) = cards.card(device), out.shape[1], w.codes.shape
    routed, ragged = division.routed, division.depth is not None
    counted = routed is not None or (division.counts is not None and not ragged)
    names = (None if t is None else NAMES[t.dtype] for t in (x.codes, w.codes, x.scales, w.scales))
    formats = Formats(*names, packed=division.packed and counted, native=card.converts_fp8)  # type: ignore[misc, arg-type]
    aligned = height % 16 == 0 and all(_is_aligned(t) for t in (out, bias, residual) if t is not None)
    varies = w.scales is not None and live_strides(w.scales)[-2] != 0
    by_row = varies and (w.block[0] == 1 or bool(epilogue.gated and height % BLOCK))
    dense_scales = _has_dense_scales(x), _has_dense_scales(w)
    schedule = bool(routed and routed.share), bool(routed and routed.ids), ragged
    problem = Problem(formats, bool(epilogue.gated), by_row, out.itemsize, aligned, counted, dense_scales, *schedule)
    shape = Shape(max(len(out), len(w.codes)), rows, height, width)
    settings = config.choose(problem, shape._replace(rows=config.bucket(problem, shape)), card, eps is not None)
    finish = Finish(
        channel_scales=False,
        bias=None if bias is None else "matrix" if bias_rows else "vector",
        activation=None if epilogue.activation == "identity" else epilogue.activation,
        gated=problem.gated,
        combine=None if residual is None else epilogue.combine,
        post=epilogue.post,
        halves=2 if problem.gated or isinstance(settings, FewRows) else 1,
    )
    sides = _operand("x", x, routed_gather(routed) if routed else ()), _operand("w", w)
    operands: tuple[Any, ...] = *sides, _groups(division, shape), integer(width), integer(int(settled))
    target = (
        _target(out, bias, residual, height, finish.halves, aligned),
        _wide(live_strides(out)[0], 8 if aligned else 1),
    )
    if isinstance(settings, FewRows):
        blocks, admit_step = config.few_rows_grid(settings, problem, shape, card)
        norm = () if eps is None else (address("x_scales", x.codes.dtype, True), real(eps))
        arguments = *operands, integer(admit_step), *target, norm
        return Bound(few_rows_fp8, device, arguments, settings, blocks, Tensors._fields, None, (formats, finish)), False
    clusters, work = config.tiled_grid(settings, shape, card, division.makes_room)
    sharing = clusters * bool(work.shared_tiles)
    scratch = Scratch(sharing * settings.tokens * settings.features, sharing * settings.warps + settings.draws)
    maps = _maps("x", x.codes, settings.boxes[0], ragged) + _maps("w", w.codes, settings.boxes[1], ragged)
    arguments = maps, *operands, Work._make(map(integer, work)), *target, integer(zero_unused * len(out) * rows)
    return Bound(tiled_fp8, device, arguments, settings, clusters, Tensors._fields, scratch, (finish,)), True
