"""`attention` on an NVIDIA GPU. With shared prefixes, one launch takes those and a second each row's own tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from ..device.describe import view
from ..runtime import card as cards
from ..runtime.binding import Bound, address, integer, real
from ..runtime.scratch import Scratch
from ..runtime.sizes import ceil_div
from ..runtime.strides import dense_size, overlap
from . import binding, config
from .kernels.arguments import Batch, Grid, Inputs, Results, Tables
from .kernels.attend import attend
from .kernels.combine import combine
from .latent_settings import Latent
from .operands import MOST_TOKENS, Operands, Optional, Options, Rotation, Storage, mask_bits, result_dtype, result_shape
from .settings import Attend as Settings
from .settings import Problem
from .shard import Shard

LOG2_E = math.log2(math.e)
NAMES = (*Storage._fields, *Operands._fields, "out", "lse", "prefix_out", "prefix_lse")
Launch = Callable[[int, Sequence[Any]], Any]  # on a stream, with the tensors of those names


def _tables(storage: Storage, beam_table: Optional) -> Tables:
    entries = 0 if storage.k_table is None else storage.k_table.shape[-1]
    tables = filter(None, (view("k_table", storage.k_table), view("v_table", storage.v_table)))
    beam_width = 1 if beam_table is None else beam_table.shape[1]
    return Tables(tuple(tables), integer(entries), view("beam_table", beam_table), integer(beam_width))


def _batch(storage: Storage, operands: Operands, window: int | None, shard: Shard | None) -> Batch:
    tokens, rows, mask, beams = operands.q.shape[:-2].numel(), storage.rows, operands.mask, operands.beam_table
    most_new = tokens // rows if operands.q_offsets is None else tokens
    if mask is not None:
        most_new = min(most_new, mask.shape[-2], mask.shape[-1] * mask_bits(mask))
    return Batch(
        lengths=view("lengths", operands.lengths),
        q_offsets=view("q_offsets", operands.q_offsets),
        shared_lengths=view("shared_lengths", operands.shared_lengths if rows else None),
        page_offsets=view("page_offsets", storage.page_offsets),
        window=() if window is None else (integer(min(window, MOST_TOKENS)),),
        mask=view("mask", mask),
        rows=integer(rows),
        tokens=integer(tokens),
        most_new=integer(most_new),
        sharers=integer(1 if operands.shared_lengths is None or not rows else rows // len(operands.shared_lengths)),
        capacity=integer(storage.capacity if beams is None else min(storage.capacity, beams.shape[2])),
        shard=tuple(map(integer, shard or ())),
    )


def _inputs(operands: Operands, options: Options, tail: int, views: binding.TokenViews) -> Inputs:
    scale, cap = operands.q.shape[-1] ** -0.5 if options.scale is None else options.scale, options.softcap
    return Inputs(
        q=views("q", operands.q),
        k=views("new_k", operands.new_k, tail=tail),
        v=views("new_v", operands.new_v),
        angles=binding.angle_arguments(Rotation(*operands[-3:]), views),
        scale=real(scale * LOG2_E if cap is None else scale / cap),
        cap=() if cap is None else (real(cap * LOG2_E),),
    )


def _typical_new(batch: Batch) -> int:
    """Packed rows' counts are on the device. Twice their mean keeps most rows of an uneven batch to one tile."""
    tokens, rows, most = batch.tokens.value, max(batch.rows.value, 1), batch.most_new.value
    return max(min(most, 2 * tokens // rows, tokens - rows + 1), 1) if batch.q_offsets else most


def _launch(device: int, problem: Problem, heads: int, arguments: tuple[Any, ...]) -> Launch:
    card, batch = cards.card(device), arguments[2]
    sharers = batch.sharers.value if problem.prefix else 1
    units = batch.rows.value // sharers + 2 * bool(batch.q_offsets)
    queries = sharers * _typical_new(batch) * problem.group
    if problem.tail:
        heads, bf16 = config.latent_heads(problem, queries, card), arguments[3].q.start.type.name == "*bf16"
        problem, queries = replace(problem, group=problem.group // heads), queries // heads
        settings: Settings = config.choose_latent(problem, queries, units, bool(batch.window), bf16, card)
    else:
        settings = config.choose(problem, queries, units, heads, bool(batch.window), card)
    longest = min(batch.capacity.value, batch.window[0].value if batch.window else MOST_TOKENS)
    pace = config.pace(settings, heads, units * ceil_div(queries, settings.rows) * longest, card)
    if problem.prefix and not problem.tail:
        pace = pace._replace(lead=1 << 29, early=0)  # the second launch starts as soon as this one has waited
    arguments += (Grid._make(map(integer, (heads, *pace[1:]))),)
    if isinstance(settings, Latent):
        return _latent_launches(device, settings, pace.blocks, arguments)
    scratch = Scratch(pace.blocks * settings.slot_floats * (pace.runs > 1), pace.blocks * settings.warps)
    return Bound(attend, device, arguments, settings, pace.blocks, NAMES, scratch)


def _latent_launches(device: int, settings: Latent, blocks: int, arguments: tuple[Any, ...]) -> Launch:
    scratch, (results, grid) = Scratch(2 * blocks * settings.slot_floats, blocks), arguments[4:]
    first = Bound(attend, device, arguments, settings, blocks, NAMES, scratch)
    left = address("scratch", torch.float32, True), address("scratch", torch.int64, offset=4 * scratch.floats)
    second = Bound(
        combine, device, (*left, results, grid.heads, integer(blocks)), config.combine(settings, blocks),
        config.combine_blocks(settings, cards.card(device)), ("scratch", *NAMES),
    )  # fmt: skip
    return lambda stream, tensors: second(stream, (first(stream, tensors), *tensors))


class Attend(cards.OnDevice):
    def __init__(
        self, storage: Storage, operands: Operands, options: Options, out: Optional, lse_out: Optional = None
    ) -> None:
        q, (_, page_size, heads, dim) = operands.q, storage.v.shape
        self._device, self._dtype, self._return_lse = (
            q.device.index,
            result_dtype(operands, options),
            options.return_lse,
        )
        card = binding.card_for(q, storage.k.dtype, self._dtype)
        result = torch.empty(result_shape(q, dim), dtype=self._dtype, device="meta")
        lse = torch.empty(q.shape[:-1], device="meta")
        (self._shape, self._strides), self._lse_size = dense_size(result.shape), dense_size(q.shape[:-1])
        self._in_place = out is not None and binding.by_token(out, 2) is not None
        self._views = binding.TokenViews()

        cache, form = binding.cache_arguments(storage, options.style, card)
        batch, inputs = (
            _batch(storage, operands, options.window, options.shard),
            _inputs(operands, options, storage.tail, self._views),
        )
        tables = _tables(storage, operands.beam_table)
        problem = Problem(
            **asdict(form),
            itemsize=storage.k.itemsize,
            page_size=0 if storage.k_table is None else page_size,
            group=q.shape[-2] // heads,
            mask_bits=0 if operands.mask is None else mask_bits(operands.mask),
            appends=operands.new_k is not None,
            prefix=False,
            follows=False,
            relayed=0 if tables.beams else len(tables.pages),
        )
        flat_lse = lse.view(-1, q.shape[-2]).float()
        own_lse = None if lse_out is None else _by_token_and_head(lse_out)
        self._lse_in_place = own_lse is not None
        results = Results(
            out=self._views("out", out if self._in_place else result),
            lse=view("lse", flat_lse if own_lse is None else own_lse) if options.return_lse else (),
            out_scale=view("out_scale", operands.out_scale)
            if options.out_factor is None
            else (real(options.out_factor),),
            sinks=view("sinks", operands.sinks),
            earlier=(),
        )
        found = cache, tables, batch
        self._prefixes = None
        if batch.shared_lengths:
            earlier = self._views("prefix_out", result.float()), view("prefix_lse", flat_lse)
            arguments = *found, inputs._replace(k=(), v=()), Results(*earlier, (), (), ())
            over_prefixes = replace(problem, prefix=True, relayed=len(tables.pages))
            self._prefixes = _launch(self._device, over_prefixes, heads, arguments)
            problem, results = replace(problem, follows=not storage.tail), results._replace(earlier=earlier)
        self._rows = _launch(self._device, problem, heads, (*found, inputs, results))

    def _run(
        self, storage: Storage, operands: Operands, out: Optional, lse_out: Optional = None
    ) -> tuple[torch.Tensor, Optional]:
        if out is not None and self._in_place:
            if read := _overlapping(out, operands):
                operands = operands._replace(**{name: _moved(getattr(operands, name)) for name in read})
            result = out
            torch.autograd.graph.increment_version(out)
        else:
            result = cards.allocate(self._shape, self._strides, self._dtype)
        if self._views.copied:
            operands = self._views.prepare(operands)
        if lse_out is not None and self._lse_in_place:
            lse: Optional = lse_out
            torch.autograd.graph.increment_version(lse_out)
        else:
            lse = cards.allocate(*self._lse_size, torch.float32) if self._return_lse else None
        tensors: tuple[Optional, ...] = (*storage, *operands, result, lse)
        stream = cards.current_stream(self._device)
        if self._prefixes is None:
            self._rows(stream, tensors)
        else:
            tensors += (
                cards.allocate(self._shape, self._strides, torch.float32),
                cards.allocate(*self._lse_size, torch.float32),
            )
            _held = self._prefixes(stream, tensors)
            self._rows(stream, tensors)
        if lse_out is not None and lse is not None and lse is not lse_out:
            lse = lse_out.copy_(lse)
        return result if out is None or out is result else out.copy_(result), lse


def _by_token_and_head(lse: torch.Tensor) -> Optional:
    try:
        return lse.view(-1, lse.shape[-1])
    except RuntimeError:
        return None


def _overlapping(out: torch.Tensor, operands: Operands) -> list[str]:
    return [name for name in ("q", "new_k", "new_v") if (t := getattr(operands, name)) is not None and overlap(out, t)]


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which the plan is bound to."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
