"""Write a model's quantised layers in the one standard format that fits them all, with its `quantization_config`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import gcd
from typing import Any

import torch

from ..formats import compressed_tensors, gptq
from ..formats.fp8_format import BLOCK, fills_blocks
from ..formats.fp8_tensor import FP8Tensor
from ..formats.int_format import Planes, count_groups
from ..formats.int_weight import IntWeight
from ..gemm.checks import Weight
from .compressed_tensors import BLOCKS, FLOAT, NAME, PACKED
from .deepseek import CODES, widened
from .groups import repeated

Scheme = dict[str, Any]
Encoded = tuple[dict[str, torch.Tensor], Scheme]
Groups = Sequence[tuple[Scheme, Sequence[str]]]


class Writer:
    """It notes each layer's scheme. The first of the `groups` is the rule, and the others are exceptions."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = defaultdict(list)

    def write(self, weight: Weight, names: Sequence[str]) -> tuple[dict[str, torch.Tensor], str]:
        """The layer's tensors on the host, and its scheme as text."""
        tensors, scheme = self._encode(weight)
        self._names[text := json.dumps(scheme)] += names
        return {key: _own_copy(tensor) for key, tensor in tensors.items()}, text

    def settings(self, dense: list[str], rule: str | None = None) -> dict[str, Any]:
        """`dense` names the layers that were left. `rule` is a scheme, by default the commonest."""
        order = sorted(self._names, key=lambda text: (text != rule, -len(self._names[text])))
        return self._describe([(json.loads(text), self._names[text]) for text in order], dense)

    def suits_stacking(self, schemes: Iterable[str]) -> bool:
        """Whether transformers can stack experts that have these schemes."""
        return True

    def _encode(self, weight: Any) -> Encoded:
        raise NotImplementedError

    def _describe(self, groups: Groups, dense: list[str]) -> dict[str, Any]:
        raise NotImplementedError


class DeepSeekWriter(Writer):
    def _encode(self, weight: FP8Tensor) -> Encoded:
        return {"weight": weight.data, "weight_scale_inv": widened(weight.scales)}, {}

    def _describe(self, groups: Groups, dense: list[str]) -> dict[str, Any]:
        fixed = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return fixed | {"weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": dense}


class GPTQWriter(Writer):
    def __init__(self, act_order: bool) -> None:
        super().__init__()
        self.act_order = act_order

    def _encode(self, weight: IntWeight) -> Encoded:
        tensors = gptq.write(weight)
        if len(tensors["scales"]) != count_groups(weight.shape[1], weight.group_size):
            raise ValueError("its groups are uneven; for GPTQ they must each fill group_size")
        return tensors, {"bits": weight.bits, "group_size": weight.group_size or -1, "sym": weight.symmetric}

    def _describe(self, groups: Groups, dense: list[str]) -> dict[str, Any]:
        dynamic: dict[str, Scheme] = {f"-:{re.escape(name)}$": {} for name in dense}
        dynamic |= {f"+:{re.escape(name)}$": scheme for scheme, names in groups[1:] for name in names}
        head = any("lm_head" in names for _, names in groups)
        fixed = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "format": "gptq_v2"}
        return fixed | groups[0][0] | {"desc_act": self.act_order, "lm_head": head, "dynamic": dynamic}


class CompressedTensorsWriter(Writer):
    def suits_stacking(self, schemes: Iterable[str]) -> bool:
        scheme, *others = map(json.loads, set(schemes))
        known = scheme["type"] == "int" or scheme["strategy"] in ("tensor", "channel")
        return known and scheme["symmetric"] and not others

    def _encode(self, weight: Weight) -> Encoded:
        return self._floats(weight) if isinstance(weight, FP8Tensor) else self._integers(weight)

    def _integers(self, weight: IntWeight) -> Encoded:
        (codes, scales, zeros), width, size = weight.to_codes(), weight.shape[1], weight.group_size
        if size is not None:
            times, size = size // gcd(size, width), gcd(size, width)
            scales = repeated(scales, times, width // size)
            zeros = None if zeros is None else repeated(zeros, times, width // size)
        scheme = {"type": "int", "num_bits": weight.bits, "symmetric": weight.symmetric, "group_size": size}
        tensors = compressed_tensors.write_planes(Planes(codes, scales, zeros), weight.bits)
        return tensors, scheme | {"strategy": "group" if size else "channel"}

    def _floats(self, weight: FP8Tensor) -> Encoded:
        (rows, width), scales = weight.shape, widened(weight.scales)
        scheme: Scheme = {"type": "float", "num_bits": 8, "symmetric": True}
        if weight.block == BLOCKS["tensor"]:
            scales, scheme = scales.reshape(1), scheme | {"strategy": "tensor"}
        elif _in_whole_blocks(weight):
            scheme |= {"strategy": "block", "block_structure": [BLOCK, BLOCK]}
        else:
            scales, size = repeated(scales, weight.block[0] or rows, rows, 0), gcd(BLOCK, width)
            scheme |= {"strategy": "channel"}
            if weight.block[1] is not None:
                scales = repeated(scales, BLOCK // size, width // size)
                scheme |= {"strategy": "group", "group_size": size}
        return {"weight": weight.data, "weight_scale": scales}, scheme

    def _describe(self, groups: Groups, dense: list[str]) -> dict[str, Any]:
        described = {
            f"group_{index}": {
                "targets": list(names) if index else ["Linear"],
                "format": PACKED if scheme["type"] == "int" else FLOAT,
                "weights": scheme | {"dynamic": False},
                "input_activations": None,
            }
            for index, (scheme, names) in enumerate(groups)
        }
        formats = {str(group["format"]) for group in described.values()}
        return {
            "quant_method": NAME,
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": described,
            "ignore": dense,
        }


def writer_for(weights: Iterable[Weight], conv1d: bool) -> Writer:
    """Of these formats, only GPTQ has a place for act-order and for layers that were GPT-2's `Conv1D`."""
    floats = act_order = False
    blocks = True
    for weight in weights:
        if isinstance(weight, FP8Tensor) and weight.dtype != CODES:
            raise ValueError(f"a weight has dtype {weight.dtype}; in a standard checkpoint it must be {CODES}")
        floats |= isinstance(weight, FP8Tensor)
        act_order |= isinstance(weight, IntWeight) and weight.columns is not None
        blocks &= _in_whole_blocks(weight)
    if not (act_order or conv1d):
        return DeepSeekWriter() if blocks else CompressedTensorsWriter()
    if floats:
        raise ValueError(f"no standard checkpoint holds FP8 with {'Conv1D layers' if conv1d else 'act-order'}")
    return GPTQWriter(act_order)


def _in_whole_blocks(weight: Weight) -> bool:
    return isinstance(weight, FP8Tensor) and weight.block == (BLOCK, BLOCK) and fills_blocks(weight.shape)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses tensors that share memory, as the slices of stacked experts do."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
