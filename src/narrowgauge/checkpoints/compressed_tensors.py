"""compressed-tensors: integer weights with 16-bit activations, and FP8."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formats import compressed_tensors
from ..formats.fp8_format import BLOCK, Block, fills_blocks
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import BITS, FLOATS, count_groups
from ..formats.int_weight import IntWeight
from ..formats.stored import IntScheme, fetch
from ..formats.words import pack_words
from ..gemm.checks import Weight
from .deepseek import RANGES, read_fp8
from .groups import int_weight, merged
from .settings import Settings, Tensors, choice, group_size

NAME = "compressed-tensors"
PACKED, FLOAT = "pack-quantized", "float-quantized"
BLOCKS: dict[str, Block] = {"tensor": (None, None), "channel": (1, None), "group": (1, BLOCK), "block": (BLOCK, BLOCK)}


class Scheme(NamedTuple):
    integer: bool
    bits: int
    strategy: str
    group_size: int | None
    symmetric: bool
    act_order: bool


class CompressedTensors:
    KEYS: tuple[str, ...] = (*compressed_tensors.KEYS, "weight", *RANGES)

    def __init__(self, settings: Settings) -> None:
        if settings.get("transform_config"):
            raise ValueError(f"{NAME}'s transform_config is set; it must be empty, as rotations are not supported")
        choice(settings.get("sparsity_config") or {}, f"{NAME}'s sparsity_config", "format", ("dense",), "dense")
        groups = (settings.get("config_groups") or {}).values()
        schemes = {target: _scheme(group, settings.get("format")) for group in groups for target in group["targets"]}
        self.default = schemes.pop("Linear", None)
        self.named = {target: scheme for target, scheme in schemes.items() if not target.startswith("re:")}
        self.patterns = [(re.compile(key[3:]), schemes[key]) for key in sorted(schemes.keys() - self.named.keys())]

    def read(self, tensors: Tensors, shape: torch.Size, names: Sequence[str]) -> Weight:
        matches = [self.named[name] for name in names if name in self.named]
        matches += [scheme for pattern, scheme in self.patterns if any(map(pattern.match, names))]
        scheme = matches[0] if matches else self.default
        if scheme is None:
            raise ValueError("weight is quantised; it must be among the targets of the config_groups")
        return _read_integers(tensors, shape, scheme) if scheme.integer else _read_floats(tensors, shape, scheme)


def _scheme(group: Settings, overall: str | None) -> Scheme:
    choice(group, NAME, "format", (PACKED, FLOAT, "naive-quantized", "int-quantized"), overall)
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    integer = choice(weights, NAME, "type", ("int", "float"), "int") == "int"
    bits = choice(weights, NAME, "num_bits", BITS if integer else (8,), 8)
    if inputs and (integer or (inputs.get("type"), inputs.get("num_bits")) != ("float", 8)):
        kind = f"W{bits}A{inputs.get('num_bits')} with {inputs.get('type')} input_activations"
        raise ValueError(f"{NAME}'s scheme is {kind}; it must be W4A16, W8A16 or FP8")
    choice(group, NAME, "output_activations", (None,))
    strategy = choice(weights, NAME, "strategy", tuple(BLOCKS)[: 3 if integer else 4])
    if strategy == "block":
        choice(weights, NAME, "block_structure", ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"))
    size = group_size(weights.get("group_size"), NAME) if strategy == "group" else None
    strategy = "channel" if strategy == "group" and size is None else strategy
    symmetric = choice(weights, NAME, "symmetric", (True, False) if integer else (True,), True)
    return Scheme(integer, bits, strategy, size, symmetric, weights.get("actorder") in (True, "group", "dynamic"))


def _read_integers(tensors: Tensors, shape: torch.Size, scheme: Scheme) -> IntWeight:
    tensors, like = dict(tensors), IntScheme(shape, scheme.bits, scheme.group_size, scheme.symmetric)
    for name in ("weight_scale", "weight_zero_point"):
        if scheme.strategy == "tensor" and name in tensors and tensors[name].numel() == 1:
            tensors[name] = tensors[name].reshape(1, 1).expand(shape[0], 1)
    # Some formats and older releases hold signed bytes in the place of packed words.
    if "weight" in tensors:
        tensors["weight_packed"] = _packed(tensors, "weight", tuple(shape), scheme.bits, 1)
        tensors["weight_shape"] = torch.tensor(shape)
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].dtype == torch.int8:
        per_group = shape[0], count_groups(shape[1], scheme.group_size)
        tensors["weight_zero_point"] = _packed(tensors, "weight_zero_point", per_group, scheme.bits, 0)
    plain, group_index = compressed_tensors.read_planes(tensors, like)
    if group_index is not None and (group_index == -1).all():  # never filled in
        group_index = None
    if scheme.act_order and group_index is None:
        raise ValueError("weight_g_idx is missing; with an actorder of 'group' it must be stored")
    return int_weight(plain, scheme.bits, scheme.group_size, group_index)


def _packed(tensors: Tensors, name: str, shape: tuple[int, ...], bits: int, dim: int) -> torch.Tensor:
    fields = fetch(tensors, name, shape, (torch.int8,)).view(torch.uint8) + (1 << bits - 1)
    if int(fields.max()) >> bits:
        raise ValueError(f"{name} has values out of range; they must fit in {bits} bits")
    return pack_words(fields, bits, dim)


def _read_floats(tensors: Tensors, shape: torch.Size, scheme: Scheme) -> FP8Tensor:
    if "weight_g_idx" in tensors or ("weight_zero_point" in tensors and tensors["weight_zero_point"].float().any()):
        raise ValueError("weight has a weight_g_idx or a weight_zero_point; in FP8 it must have neither")
    size = scheme.group_size
    if size is None:
        return read_fp8(tensors, "weight_scale", shape, BLOCKS[scheme.strategy])
    fine = fetch(tensors, "weight_scale", (shape[0], count_groups(shape[1], size)), FLOATS)
    scales = None if BLOCK % size else merged(fine, BLOCK // size)
    if scales is None:
        raise ValueError(f"weight has a group_size of {size}; in FP8 it must be {BLOCK}")
    blocks = None if fills_blocks(shape) else merged(scales, BLOCK, 0)  # short blocks are written as groups
    block = BLOCKS["group" if blocks is None else "block"]
    return read_fp8({**tensors, "weight_scale": scales if blocks is None else blocks}, "weight_scale", shape, block)
