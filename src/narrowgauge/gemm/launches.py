"""Each kernel's argument types, and its launch for one problem size. A variant is compiled once."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch

from ..device.arguments import Matrix, Target, Work
from ..device.decode import Decoder
from ..device.epilogue import Finish
from ..formats.fragments import CHUNK_WORDS, STRIP_ROWS, chunk_columns
from ..formats.int_format import Planes, count_groups
from ..formats.int_weight import IntWeight
from ..runtime.binding import SCRATCH_TYPES
from ..runtime.card import Card
from ..runtime.launch import Kernel, Scalar, Tiles, pointer
from ..runtime.scratch import Scratch
from . import config, expanded
from .few_rows_int import few_rows
from .many_rows import many_rows
from .settings import FewRows, ManyRows, Product

INT = Scalar()
# The stream, the address of x, those of the weight's planes, and the values of `Target` and of any norm.
Launch = Callable[[int, int, tuple[int, int, int], tuple[Any, ...]], None]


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


def describe(weight: IntWeight, dtype: torch.dtype, card: Card) -> tuple[Source, Product]:
    form, (_, scales, zeros) = weight.form, weight.packed
    decoder = Decoder(form.bits, form.group_size, zeros is not None, form.small_scales)
    scale_bytes = 0 if form.group_size is None else scales.element_size()
    product = Product(form.out_features, form.width, form.bits, form.group_size, scale_bytes, zeros is not None)
    return Source(weight.device, card, decoder, dtype, scales.dtype), product


def whole_vectors(width: int) -> int:
    """Kernels move rows in vectors of 8 elements."""
    return width + -width % 8


def _matrix(dtype: torch.dtype, multiple: int) -> Matrix:
    start = pointer(dtype, 16 if multiple > 1 else dtype.itemsize)
    return Matrix(start, Scalar("i64", multiple), INT, Scalar("i32", multiple))


def _plane_types(source: Source) -> tuple[Matrix, ...]:
    return _matrix(torch.int32, CHUNK_WORDS), _matrix(source.scales, 16), _matrix(torch.uint8, 16)


def _values(*matrices: torch.Tensor | None) -> list[int]:
    """The arguments of contiguous matrices, or of the first of several."""
    return [v for t in matrices for v in ((0,) * 4 if t is None else (t.data_ptr(), t.shape[-1], *t.shape[-2:]))]


def plane_sizes(product: Product) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The stride, height and width of the packed words, and of the scales or zeros."""
    words = -(-product.width // chunk_columns(product.bits)) * CHUNK_WORDS
    groups = STRIP_ROWS * count_groups(product.width, product.group_size)
    return (words, product.strips, words), (groups, product.strips, groups)


def _target_types(source: Source, sink: Sink) -> Target:
    out, bias, residual = (_matrix(dtype, 8 if sink.aligned else 1) for dtype in (sink.out, sink.bias, sink.residual))
    return Target(*out[:2], *bias[:2], *residual[:2], pointer(source.scales), out.width, out.width)


@cache
def few_rows_kernel(source: Source, sink: Sink, settings: FewRows) -> Kernel:
    norm = (pointer(source.x), Scalar("fp32")) if settings.normed else ()
    types = (_matrix(source.x, 8), *_plane_types(source), INT, _target_types(source, sink), norm)
    constants = (replace(source.decoder, small_scales=False), sink.finish, settings)
    rings = settings.shared_bytes
    return Kernel(
        few_rows, source.card, types, constants, warps=settings.warps, registers=settings.registers, shared_bytes=rings
    )


def launch_few_rows(
    source: Source, sink: Sink, settings: FewRows, product: Product, rows: int, x_stride: int
) -> Launch:
    """x must be zero from the product's width to the next multiple of 8."""
    kernel = few_rows_kernel(source, sink, settings)
    blocks, admit_step = config.few_rows_grid(settings, rows, product, source.card)
    x_size, (words, groups) = (x_stride, rows, whole_vectors(product.width)), plane_sizes(product)

    def launch(stream: int, x: int, planes: tuple[int, int, int], target: tuple[int, ...]) -> None:
        codes, scales, zeros = planes
        kernel(blocks, stream, x, *x_size, codes, *words, scales, *groups, zeros, *groups, admit_step, *target)

    return launch


def tiled_planes(source: Source) -> tuple[bool, bool, bool]:
    return True, source.decoder.group_size is not None, source.decoder.zero_points


def many_rows_tiles(source: Source, settings: ManyRows) -> tuple[Tiles, tuple[Tiles, ...]]:
    """Those of x, and of the planes that have any."""
    decoder, strips = source.decoder, settings.strips
    weight = [Tiles(torch.int32, (strips, settings.step * decoder.bits // 2))]
    if decoder.group_size is not None:
        weight.append(Tiles(source.scales, (strips, 16 * settings.groups)))
    if decoder.zero_points:
        weight.append(Tiles(torch.uint8, (strips, 16 * settings.zero_groups)))
    return Tiles(source.x, (settings.tokens, settings.step), swizzle=128), tuple(weight)


@cache
def many_rows_kernel(source: Source, sink: Sink, settings: ManyRows) -> Kernel:
    x, weight = many_rows_tiles(source, settings)
    return Kernel(
        many_rows,
        source.card,
        (x, weight, Work(*[INT] * len(Work._fields)), _target_types(source, sink), (), SCRATCH_TYPES),
        (source.decoder, sink.finish, settings),
        warps=settings.strips,
        registers=settings.registers,
        cluster=settings.cluster,
    )


def launch_many_rows(
    source: Source, sink: Sink, settings: ManyRows, product: Product, rows: int, x_stride: int
) -> Launch:
    kernel = many_rows_kernel(source, sink, settings)
    while kernel.shared_bytes > config.shared_room(settings, source.card):  # transposing fp32 takes more than planned
        settings = replace(settings, stages=settings.stages - settings.teams)
        kernel = many_rows_kernel(source, sink, settings)
    clusters, work = config.many_rows_grid(settings, rows, product, source.card)
    warps = clusters * settings.strips * bool(work.shared_tiles)
    scratch = Scratch(warps * 16 * settings.tokens, warps)
    words, groups = plane_sizes(product)
    tiled = tiled_planes(source)

    @lru_cache(maxsize=1024)
    def weight_maps(planes: tuple[int, int, int]) -> tuple[Any, ...]:
        matrices = compress(zip(planes, (words, groups, groups), strict=True), tiled)
        return sum((kernel.tensor_map(index, address, *size) for index, (address, size) in enumerate(matrices, 1)), ())

    def launch(stream: int, x: int, planes: tuple[int, int, int], target: tuple[int, ...]) -> None:
        x_map = kernel.tensor_map(0, x, x_stride, rows, product.width, work.loaded_tokens)
        _held, shared = scratch.allocate()
        kernel(clusters, stream, *x_map, *weight_maps(planes), *work, *target, *shared)

    return launch


@cache
def dequantize_kernel(source: Source) -> Kernel:
    types = (*_plane_types(source), _matrix(source.x, 8))
    return Kernel(expanded.dequantize, source.card, types, (source.decoder,), warps=expanded.WARPS, overlap=False)


def launch_dequantize(source: Source, stream: int, weight: Planes, dense: torch.Tensor) -> None:
    blocks = -(-weight.codes.shape[-2] // expanded.STRIPS.value) * -(-dense.shape[-1] // expanded.COLUMNS.value)
    blocks *= dense.shape[:-2].numel()
    dequantize_kernel(source)(blocks, stream, *_values(*weight, dense))


@cache
def gradient_kernel(source: Source, tokens: int) -> Kernel:
    types, constants = (*_plane_types(source), _matrix(source.x, 16), _matrix(source.x, 8)), (source.decoder, tokens)
    return Kernel(expanded.input_gradient, source.card, types, constants, warps=expanded.WARPS, overlap=False)


def launch_gradient(
    source: Source, tokens: int, stream: int, weight: Planes, upstream: torch.Tensor, result: torch.Tensor
) -> None:
    blocks = -(-len(result) // tokens) * -(-result.shape[1] // expanded.COLUMNS.value)
    gradient_kernel(source, tokens)(blocks, stream, *_values(*weight, upstream, result))
