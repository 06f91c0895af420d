"""`attention` on an NVIDIA GPU. With shared prefixes, one launch takes those and a second each row's own tokens."""

import math
from dataclasses import replace
from typing import Any

import torch

from ..device.describe import view
from ..runtime import card as cards
from ..runtime.binding import Bound, integer, real
from ..runtime.scratch import Scratch
from ..runtime.sizes import ceil_div
from ..runtime.strides import dense_size, overlap
from . import binding, config
from .kernels.arguments import Batch, Grid, Inputs, Results, Tables
from .kernels.attend import attend
from .operands import MOST_TOKENS, Operands, Optional, Options, Rotation, Storage, mask_bits, result_dtype
from .settings import Problem
from .shard import Shard

LOG2_E = math.log2(math.e)
NAMES = (*Storage._fields, *Operands._fields, "out", "lse", "prefix_out", "prefix_lse")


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


def _inputs(operands: Operands, options: Options, views: binding.TokenViews) -> Inputs:
    scale, cap = operands.q.shape[-1] ** -0.5 if options.scale is None else options.scale, options.softcap
    return Inputs(
        q=views("q", operands.q),
        k=views("new_k", operands.new_k),
        v=views("new_v", operands.new_v),
        angles=binding.angle_arguments(Rotation(*operands[-3:]), views),
        scale=real(scale * LOG2_E if cap is None else scale / cap),
        cap=() if cap is None else (real(cap * LOG2_E),),
    )


def _typical_new(batch: Batch) -> int:
    """Packed rows' counts are on the device. Twice their mean keeps most rows of an uneven batch to one tile."""
    tokens, rows, most = batch.tokens.value, max(batch.rows.value, 1), batch.most_new.value
    return max(min(most, 2 * tokens // rows, tokens - rows + 1), 1) if batch.q_offsets else most


def _launch(device: int, problem: Problem, heads: int, arguments: tuple[Any, ...]) -> Bound:
    card, batch = cards.card(device), arguments[2]
    sharers = batch.sharers.value if problem.prefix else 1
    units = batch.rows.value // sharers + 2 * bool(batch.q_offsets)
    queries = sharers * _typical_new(batch) * problem.group
    settings = config.choose(problem, queries, units, heads, bool(batch.window), card)
    longest = min(batch.capacity.value, batch.window[0].value if batch.window else MOST_TOKENS)
    pace = config.pace(settings, heads, units * ceil_div(queries, settings.rows) * longest, card)
    if problem.prefix:
        pace = pace._replace(lead=1 << 29, early=0)  # the second launch starts as soon as this one has waited
    scratch = Scratch(pace.blocks * settings.slot_floats * (pace.runs > 1), pace.blocks * settings.warps)
    grid = Grid._make(map(integer, (heads, *pace[1:])))
    return Bound(attend, device, (*arguments, grid), settings, pace.blocks, NAMES, scratch)


class Attend(cards.OnDevice):
    def __init__(
        self, storage: Storage, operands: Operands, options: Options, out: Optional, lse_out: Optional = None
    ) -> None:
        q, (_, page_size, heads, dim) = operands.q, storage.k.shape
        self._device, self._dtype, self._return_lse = (
            q.device.index,
            result_dtype(operands, options),
            options.return_lse,
        )
        card = binding.card_for(q, storage.k.dtype, self._dtype)
        result, lse = torch.empty(q.shape, dtype=self._dtype, device="meta"), torch.empty(q.shape[:-1], device="meta")
        (self._shape, self._strides), self._lse_size = dense_size(q.shape), dense_size(q.shape[:-1])
        self._in_place = out is not None and binding.by_token(out, 2) is not None
        self._views = binding.TokenViews()

        cache, aligned = binding.cache_arguments(storage)
        batch, inputs = (
            _batch(storage, operands, options.window, options.shard),
            _inputs(operands, options, self._views),
        )
        tables = _tables(storage, operands.beam_table)
        problem = Problem(
            dim=dim,
            aligned=aligned,
            style=options.style,
            overlap=card.overlaps_launches,
            itemsize=storage.k.itemsize,
            token_scales=(_by_token(storage.k_scale), _by_token(storage.v_scale)),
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
            problem, results = replace(problem, follows=True), results._replace(earlier=earlier)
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


def _by_token(scale: Optional) -> bool:
    return scale is not None and scale.ndim == 3


def _overlapping(out: torch.Tensor, operands: Operands) -> list[str]:
    return [name for name in ("q", "new_k", "new_v") if (t := getattr(operands, name)) is not None and overlap(out, t)]


def _moved(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, which the plan is bound to."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
