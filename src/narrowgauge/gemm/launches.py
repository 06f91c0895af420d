"""Each kernel's argument types, and its launch for one problem size. A variant is compiled once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from ..device.decode import Decoder
from ..device.epilogue import Finish, Target
from ..device.matrix import Matrix
from ..device.schedule import Work
from ..formats.fragments import CHUNK_WORDS, half_height
from ..formats.int_format import Planes
from ..formats.int_weight import IntWeight
from ..runtime.card import Card
from ..runtime.launch import Kernel, Scalar, Tiles, pointer
from ..runtime.scratch import Scratch
from . import config, expanded
from .few_rows import few_rows
from .many_rows import many_rows

INT = Scalar()
Launch = Callable[[int, int, Planes, tuple[int, ...]], None]  # stream, address of x, weight, the values of `Target`


class Source(NamedTuple):
    """What every kernel is compiled for. No size is among it."""

    device: torch.device
    card: Card
    decoder: Decoder
    x: torch.dtype
    scales: torch.dtype


class Sink(NamedTuple):
    """What an epilogue is compiled for."""

    finish: Finish
    out: torch.dtype
    bias: torch.dtype
    residual: torch.dtype
    aligned: bool  # whether both halves of every row start on 16 bytes and on a multiple of 8 elements


def describe(weight: IntWeight, dtype: torch.dtype, card: Card) -> tuple[Source, config.Product]:
    form, (_, scales, zeros) = weight.form, weight.packed
    decoder = Decoder(form.bits, form.group_size, zeros is not None, form.small_scales)
    scale_bytes = 0 if form.group_size is None else scales.element_size()
    product = config.Product(form.out_features, form.width, form.bits, form.group_size, scale_bytes, zeros is not None)
    return Source(weight.device, card, decoder, dtype, scales.dtype), product


def _matrix(dtype: torch.dtype, multiple: int) -> Matrix:
    start = pointer(dtype, 16 if multiple > 1 else dtype.itemsize)
    return Matrix(start, Scalar("i64", multiple), INT, Scalar("i32", multiple))


def _plane_types(source: Source) -> tuple[Matrix, ...]:
    return _matrix(torch.int32, CHUNK_WORDS), _matrix(source.scales, 16), _matrix(torch.uint8, 16)


def _plane_values(weight: Planes) -> tuple[int, ...]:
    codes, scales, zeros = weight
    (strips, words), groups = codes.shape, scales.shape[1]
    return (
        codes.data_ptr(), words, strips, words,
        scales.data_ptr(), groups, strips, groups,
        0 if zeros is None else zeros.data_ptr(), groups, strips, groups,
    )  # fmt: skip


def _target_types(source: Source, sink: Sink) -> Target:
    out, bias, residual = (_matrix(dtype, 8 if sink.aligned else 1) for dtype in (sink.out, sink.bias, sink.residual))
    return Target(*out[:2], *bias[:2], *residual[:2], pointer(source.scales), out.width, out.width)


@cache
def few_rows_kernel(source: Source, sink: Sink, settings: config.FewRows) -> Kernel:
    types = (_matrix(source.x, 8), *_plane_types(source), INT, _target_types(source, sink))
    constants = (replace(source.decoder, small_scales=False), sink.finish, settings)
    rings = settings.warps * settings.stages * settings.stage_bytes
    return Kernel(
        few_rows, source.card, types, constants, warps=settings.warps, registers=settings.registers, shared_bytes=rings
    )


def launch_few_rows(
    source: Source, sink: Sink, settings: config.FewRows, product: config.Product, rows: int, x_stride: int
) -> Launch:
    """x must be zero from the product's width to the next multiple of 8."""
    kernel = few_rows_kernel(source, sink, settings)
    blocks, admit_step = config.few_rows_grid(settings, rows, product, source.card)
    width = product.width + -product.width % 8

    def launch(stream: int, x: int, weight: Planes, target: tuple[int, ...]) -> None:
        kernel(blocks, stream, x, x_stride, rows, width, *_plane_values(weight), admit_step, *target)

    return launch


@cache
def many_rows_kernel(source: Source, sink: Sink, settings: config.ManyRows) -> Kernel:
    decoder, strips = source.decoder, settings.strips
    groups = max(settings.step // (decoder.group_size or settings.step), 1)
    weight = [Tiles(torch.int32, (strips, settings.step * decoder.bits // 2))]
    if decoder.group_size is not None:
        weight.append(Tiles(source.scales, (strips, 16 * groups)))
    if decoder.zero_points:
        weight.append(Tiles(torch.uint8, (strips, 16 * max(groups, 8 // strips))))  # a stage starts on 128 bytes
    x = Tiles(source.x, (settings.tokens, settings.step), swizzle=128)
    scratch = (pointer(torch.float32), pointer(torch.int64, 8), Scalar("i64"))
    return Kernel(
        many_rows,
        source.card,
        (x, tuple(weight), Work(*[INT] * len(Work._fields)), scratch, _target_types(source, sink)),
        (decoder, sink.finish, settings),
        warps=strips,
        registers=settings.registers,
        cluster=settings.cluster,
    )


def launch_many_rows(
    source: Source, sink: Sink, settings: config.ManyRows, product: config.Product, rows: int, x_stride: int
) -> Launch:
    kernel = many_rows_kernel(source, sink, settings)
    clusters, work = config.many_rows_grid(settings, rows, product, source.card)
    scratch = Scratch(clusters, 16 * settings.strips * settings.tokens) if Work(*work).shared_tiles else None
    tiled = [0] + [1] * (source.decoder.group_size is not None) + [2] * source.decoder.zero_points

    def launch(stream: int, x: int, weight: Planes, target: tuple[int, ...]) -> None:
        maps = kernel.tensor_map(0, x, rows, product.width, x_stride)
        planes = _plane_values(weight)
        for index, plane in enumerate(tiled, 1):
            address, stride, height, width = planes[4 * plane : 4 * plane + 4]
            maps += kernel.tensor_map(index, address, height, width, stride)
        _held, shared = (None, (0, 0, 0)) if scratch is None else scratch.allocate(source.device)
        kernel(clusters, stream, *maps, *work, *shared, *target)

    return launch


@cache
def expanded_kernel(source: Source, settings: config.Expanded, multiple: int) -> Kernel:
    function, matrices = (expanded.input_gradient, 2) if settings.tokens else (expanded.dequantize, 1)
    types = (*_plane_types(source), *[_matrix(source.x, multiple)] * matrices, Scalar("i32", multiple))
    constants = (replace(source.decoder, small_scales=False), settings)
    return Kernel(function, source.card, types, constants, warps=settings.warps, stages=settings.stages, overlap=False)


def launch_expanded(
    source: Source, settings: config.Expanded, blocks: int, stream: int, weight: IntWeight, *matrices: torch.Tensor
) -> None:
    """The matrices are contiguous."""
    half = half_height(weight.form.out_features)
    aligned = half % 8 == 0 and all(t.shape[1] % 8 == 0 and t.data_ptr() % 16 == 0 for t in matrices)
    values = [value for t in matrices for value in (t.data_ptr(), t.shape[1], *t.shape)]
    expanded_kernel(source, settings, 8 if aligned else 1)(blocks, stream, *_plane_values(weight.packed), *values, half)
