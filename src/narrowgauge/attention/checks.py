"""The argument checks of the attention ops. They see shapes, dtypes and devices, never values."""

import math
from collections.abc import Sequence

import torch

from ..formats.int_format import FLOATS
from ..runtime.checks import expect_tensor
from ..runtime.strides import live_strides
from .operands import (
    LARGEST_CODE,
    Appended,
    Operands,
    Optional,
    Options,
    Rotation,
    Storage,
    mask_bits,
    result_dtype,
    result_shape,
)
from .shard import Shard

MOST_TURN = 1 << 28  # tokens in one block for each rank
INDICES = (torch.int32, torch.int64)
MASKS = (torch.bool, torch.int16, torch.uint16, torch.int32, torch.uint32)
STYLES = ("neox", "gptj")
Shape = Sequence[int | str]  # a name stands for any size


def _text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _fits(tensor: torch.Tensor, shape: Shape) -> bool:
    return tensor.ndim == len(shape) and all(
        isinstance(b, str) or a == b for a, b in zip(tensor.shape, shape, strict=True)
    )


def expect(
    name: str, tensor: Optional, shapes: Sequence[Shape], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """Of a tensor that may be left out."""
    if tensor is None:
        return
    expect_tensor(name, tensor)
    if not any(_fits(tensor, shape) for shape in shapes):
        raise ValueError(f"{name} has shape {_text(tensor.shape)}; it must be {' or '.join(map(_text, shapes))}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {device}")


def pair(name: str, value: object) -> tuple[torch.Tensor, torch.Tensor]:
    if not (isinstance(value, (tuple, list)) and len(value) == 2 and all(isinstance(t, torch.Tensor) for t in value)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a pair of tensors, for K and for V")
    return value[0], value[1]


def refuse_gradients(op: str, *tensors: Optional) -> None:
    for tensor in tensors if torch.is_grad_enabled() else ():
        if getattr(tensor, "requires_grad", False):
            raise RuntimeError(f"{op} has no backward pass, and an argument requires a gradient; use torch.no_grad()")


def _expect_number(name: str, value: object, above: float) -> None:
    if value is not None and not (isinstance(value, (int, float)) and above < value < math.inf):
        raise ValueError(f"{name} is {value!r}; it must be a finite number" + f" above {above}" * (above > -math.inf))


def _expect_head_size(name: str, tensor: torch.Tensor, hint: str = "") -> None:
    if tensor.shape[-1] % 16 or not 16 <= tensor.shape[-1] <= 256:
        raise ValueError(f"{name} has a head size of {tensor.shape[-1]}; it must be a multiple of 16, up to 256{hint}")


def _input_dtypes(device: torch.device) -> Sequence[torch.dtype]:
    return (torch.float16, torch.bfloat16) if device.type == "cuda" else FLOATS


def _query_dtypes(cache: Storage) -> Sequence[torch.dtype]:
    return _input_dtypes(cache.k.device) if cache.k.dtype in LARGEST_CODE else (cache.k.dtype,)


def _check_latent(cache: Storage) -> None:
    k, v, _, v_table, _, k_scale, v_scale = cache
    if live_strides(v) != live_strides(k):
        raise _not_latent(k, v)
    if k.shape[2] != 1:
        raise ValueError(
            f"the cache has {k.shape[2]} KV heads; with values that are a part of the keys, it must have 1"
        )
    if v.shape[3] % 16 or cache.tail % 16 or not (16 <= v.shape[3] <= 512 and cache.tail <= 64):
        raise ValueError(
            f"k and v have head sizes of {k.shape[3]} and {v.shape[3]}; "
            "they must be multiples of 16, with v's up to 512 and k's at most 64 more"
        )
    if v_table is not None:
        raise ValueError("page_table is a pair; as v is a part of k, it must be one table")
    if v_scale is not None and (k_scale is None or (k_scale.ndim == 3) != (v_scale.ndim == 3)):
        raise ValueError(
            "v_scale has no k_scale of its own kind; as v is a part of k, give both alike, or k_scale alone"
        )


def _not_latent(k: torch.Tensor, v: torch.Tensor) -> ValueError:
    return ValueError(
        f"v has shape {_text(v.shape)} and is not the view k[..., :{v.shape[3]}] of k's own memory; "
        f"it must be that, for MLA, or have the shape {_text(k.shape)}"
    )


def check_latent_memory(k: torch.Tensor, v: torch.Tensor) -> None:
    """The one check that depends on addresses, so no plan can stand for it."""
    if k.untyped_storage() is not v.untyped_storage() or k.storage_offset() != v.storage_offset():
        raise _not_latent(k, v)


def check_storage(cache: Storage) -> None:
    k, v, k_table, v_table, page_offsets, k_scale, v_scale = cache
    expect_tensor("k", k)
    expect_tensor("v", v)
    axes = ("batch", "max_len") if k_table is None else ("pages", "page_size")
    expect("k", k, [(*axes, "kv_heads", "dim")], (*_input_dtypes(k.device), *LARGEST_CODE), k.device)
    latent = _fits(v, (*k.shape[:3], "dim")) and cache.tail > 0
    expect("v", v, [v.shape if latent else k.shape], (k.dtype,), k.device)
    if not latent:
        _expect_head_size("k", k, ", unless v is k[..., :value_dim], as in MLA")
    if k.shape[2] == 0 or (k_table is not None and k.shape[1] == 0):
        raise ValueError(f"k has shape {_text(k.shape)}; it must have at least one head, and one token in a page")
    if page_offsets is not None:
        expect("page_offsets", page_offsets, [("batch + 1",)], INDICES, k.device)
        expect("page_indices", k_table, [("entries",)], INDICES, k.device)
        if page_offsets.shape[0] == 0:
            raise ValueError("page_offsets is empty; it must have batch + 1 entries")
    elif k_table is not None:
        expect("page_table", k_table, [("batch", "pages")], INDICES, k.device)
        expect("V's page_table", v_table, [k_table.shape], INDICES, k.device)
    shapes: list[Shape] = [(), k.shape[2:3], *[k.shape[:3]] * (k.dtype in LARGEST_CODE)]
    expect("k_scale", k_scale, shapes, (torch.float32,), k.device)
    expect("v_scale", v_scale, shapes, (torch.float32,), k.device)
    if latent:
        _check_latent(cache)


def check_tables(cos: torch.Tensor, sin: torch.Tensor, style: str) -> None:
    expect_tensor("cos", cos)
    expect_tensor("sin", sin)
    expect("cos", cos, [("positions", "pairs")], FLOATS, cos.device)
    expect("sin", sin, [cos.shape], (cos.dtype,), cos.device)
    if style not in STYLES:
        raise ValueError(f"style is {style!r}; it must be one of {STYLES}")


def _check_rotation(rotation: Rotation, x: torch.Tensor, needs_positions: bool, tail: int = 0) -> None:
    (cos, _, positions), width = rotation, tail or x.shape[-1]
    if cos is None:
        return
    expect("rope's cos", cos, [("positions", "pairs")], FLOATS, x.device)
    if not 0 < 2 * cos.shape[1] <= width:
        channels = f"{tail} channels after the values" if tail else f"heads of {width}"
        raise ValueError(f"rope has {cos.shape[1]} pairs; with {channels} it must have 1 to half of that")
    if needs_positions and positions is None:
        raise ValueError("rope has no positions; outside attention it must have them, from rope.at(positions)")
    expect("rope's positions", positions, [x.shape[:-2], (math.prod(x.shape[:-2]),)], INDICES, x.device)


def _expect_writable(cache: Storage) -> None:
    for name, tensor in (("k", cache.k), ("v", cache.v), ("k_scale", cache.k_scale), ("v_scale", cache.v_scale)):
        if tensor is not None and tensor.ndim > 1 and _repeats_memory(tensor):
            raise ValueError(
                f"the cache's {name} is expanded; to be appended to, each element must have its own memory"
            )


def _expect_new(
    prefix: str, cache: Storage, k: torch.Tensor, v: Optional, tokens: Shape, dtypes: Sequence[torch.dtype]
) -> None:
    heads, widths = cache.k.shape[2], filter(None, (cache.k.shape[3], cache.tail))
    expect(f"{prefix}k", k, [(*tokens, heads, width) for width in widths], dtypes, cache.k.device)
    expect(f"{prefix}v", v, [(*tokens, heads, cache.v.shape[3])], (k.dtype,), cache.k.device)


def _repeats_memory(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _expect_out(name: str, out: Optional, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    expect(name, out, [shape], (dtype,), device)
    if out is not None and out.numel() and _repeats_memory(out):
        raise ValueError(f"{name} is expanded; each element must have its own memory")


def _check_mask(mask: Optional, q: torch.Tensor, rows: int, packed: bool) -> None:
    if mask is None:
        return
    expect_tensor("mask", mask)
    new = q.shape[1] if q.ndim == 4 else 1
    if packed:
        shapes: list[Shape] = [(rows, "new", "columns"), (q.shape[0], "columns")]
    else:
        shapes = [(rows, new, new if mask.dtype == torch.bool else "words")]
    expect("mask", mask, shapes, MASKS, q.device)
    if not packed and mask.shape[-1] * mask_bits(mask) < new:
        raise ValueError(f"mask has {mask.shape[-1]} words in a row; they must hold a bit for each of {new} new tokens")


def check_shard(shard: Shard) -> None:
    if not isinstance(shard, Shard):
        raise TypeError(f"shard is a {type(shard).__name__}; it must be a narrowgauge.parallel.Shard or None")
    rank, ranks, block = shard
    if not all(type(field) is int for field in shard) or not (0 <= rank < ranks and 1 <= block <= MOST_TURN // ranks):
        raise ValueError(
            f"shard is {shard}; its rank must be one of its ranks, and ranks * block from 1 to {MOST_TURN}"
        )


def check_attention(cache: Storage, operands: Operands, options: Options, out: Optional, lse_out: Optional) -> None:
    q, rows, device, (_, _, kv_heads, dim) = operands.q, cache.rows, cache.k.device, cache.k.shape
    expect_tensor("q", q)
    expect_tensor("lengths", operands.lengths)
    packed = operands.q_offsets is not None
    shapes: list[Shape] = [("tokens", "heads", dim)] if packed else [(rows, "heads", dim), (rows, "new", "heads", dim)]
    expect("q", q, shapes, _query_dtypes(cache), device)
    heads = q.shape[-2]
    if heads % kv_heads or heads == 0:
        raise ValueError(f"q has {heads} heads; it must have a multiple of the cache's {kv_heads}")
    if math.prod(q.shape[:-1]) > 1 << 30:
        raise ValueError(f"q has shape {_text(q.shape)}; its tokens times its heads must be at most 2**30")
    expect("lengths", operands.lengths, [(rows,)], INDICES, device)
    expect("q_offsets", operands.q_offsets, [(rows + 1,)], INDICES, device)
    expect("sinks", operands.sinks, [(heads,)], FLOATS, device)
    expect("out_scale", operands.out_scale, [(), (1,)], (torch.float32,), device)
    _expect_out("out", out, result_shape(q, cache.v.shape[3]), result_dtype(operands, options), device)
    _expect_out("lse_out", lse_out, q.shape[:-1], torch.float32, device)
    _check_mask(operands.mask, q, rows, packed)
    _check_rotation(Rotation(*operands[-3:]), q, needs_positions=False, tail=cache.tail)

    beam_table, shared = operands.beam_table, operands.shared_lengths
    expect("beam_table", beam_table, [("requests", "beams", "max_len")], INDICES, device)
    if beam_table is not None and beam_table.shape[0] * beam_table.shape[1] != rows:
        raise ValueError(f"beam_table has shape {_text(beam_table.shape)}; requests * beams must be the {rows} rows")
    expect("shared_lengths", shared, [("groups",)], INDICES, device)
    if shared is not None and rows and (shared.shape[0] == 0 or rows % shared.shape[0]):
        raise ValueError(f"shared_lengths has {shared.shape[0]} groups; their number must divide the {rows} rows")
    if options.shard is not None:
        check_shard(options.shard)
        if beam_table is not None or shared is not None:
            raise ValueError("shard is given; beam_table and shared_lengths must then be None")
    if operands.new_k is not None:
        _expect_new("append's ", cache, operands.new_k, operands.new_v, q.shape[:-2], (q.dtype,))
        _expect_writable(cache)

    _expect_number("scale", options.scale, -math.inf)
    _expect_number("softcap", options.softcap, 0)
    _expect_number("out_scale", options.out_factor, 0)
    if options.window is not None and not (isinstance(options.window, int) and options.window >= 1):
        raise ValueError(f"window is {options.window!r}; it must be a whole number from 1 up, or None")
    if options.return_lse not in (False, True):
        raise ValueError(f"return_lse is {options.return_lse!r}; it must be True or False")


def check_append(cache: Storage, appended: Appended) -> None:
    k, device = appended.new_k, cache.k.device
    for name, tensor in zip(("k", "v", "slots"), appended, strict=False):
        expect_tensor(name, tensor)
    _expect_new("", cache, k, appended.new_v, k.shape[:-2], _query_dtypes(cache))
    for slots in (appended.k_slots, appended.v_slots):
        expect("slots", slots, [k.shape[:-2], (math.prod(k.shape[:-2]),)], INDICES, device)
    _check_rotation(Rotation(*appended[-3:]), k, needs_positions=True, tail=cache.tail)
    _expect_writable(cache)


def check_rotate(x: torch.Tensor, rotation: Rotation, out: Optional) -> None:
    expect_tensor("x", x)
    expect("x", x, [(*x.shape[:-2], "heads", "dim")], _input_dtypes(x.device), x.device)
    _expect_head_size("x", x)
    _check_rotation(rotation, x, needs_positions=True)
    _expect_out("out", out, x.shape, x.dtype, x.device)


def check_merge(outs: torch.Tensor, stats: torch.Tensor, dim: int, base: float, scale: float) -> None:
    expect_tensor("outs", outs)
    expect_tensor("stats", stats)
    if outs.ndim < 2:
        raise ValueError(f"outs has shape {_text(outs.shape)}; it must have an axis of parts and a last one of values")
    expect("outs", outs, [outs.shape], FLOATS, outs.device)
    expect("stats", stats, [outs.shape[:-1], (*outs.shape[:-1], 2)], FLOATS, outs.device)
    if not isinstance(dim, int) or not -outs.ndim <= dim < outs.ndim - 1 or dim == -1:
        raise ValueError(f"dim is {dim!r}; it must be an axis of outs {_text(outs.shape)} other than the last")
    if outs.shape[-1] == 0:
        raise ValueError(f"outs has shape {_text(outs.shape)}; its last axis must not be empty")
    _expect_number("base", "None" if base is None else base, 1)
    _expect_number("scale", "None" if scale is None else scale, -math.inf)
