"""The argument checks of `linear`, which its PyTorch form shares."""

import torch

from ..formats.int_format import FLOATS
from ..formats.int_weight import IntWeight
from .epilogue import ACTIVATIONS, COMBINES, POSTS, Epilogue


def check_kinds(x: object, weight: object, bias: object, residual: object, out: object, inputs: str) -> None:
    """What must hold before the arguments can be described at all. This runs on every call."""
    if not isinstance(weight, IntWeight):
        raise TypeError(f"w is a {type(weight).__name__}; it must be an IntWeight (see quantize_weight)")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is a {type(x).__name__}; it must be a tensor")
    if bias is not None or residual is not None or out is not None:
        for name, value in (("bias", bias), ("residual", residual), ("out", out)):
            if value is not None and not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor or None")
    if inputs not in ("auto", "16bit"):
        raise ValueError(f"inputs is {inputs!r}; with an integer weight it must be 'auto' or '16bit'")


def check_linear(
    x: torch.Tensor,
    weight: IntWeight,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    epilogue: Epilogue,
) -> None:
    for name, value, allowed in (
        ("activation", epilogue.activation, tuple(ACTIVATIONS)),
        ("gated", epilogue.gated, (False, True)),
        ("combine", epilogue.combine, tuple(COMBINES)),
        ("post", epilogue.post, POSTS),
    ):
        if value not in allowed:
            raise ValueError(f"{name} is {value!r}; it must be one of {allowed}")
    if weight.packed.codes.ndim != 2:
        raise ValueError(f"w has shape {tuple(weight.shape)}; it must be [out, in], so pick one expert with w[e]")
    n, k = weight.form.out_features, weight.form.in_features
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last size must be the weight's {k} input features")
    if epilogue.gated and n % 2:
        raise ValueError(f"w has {n} rows; with gated=True it must have an even number, gate rows then up rows")

    leading = tuple(x.shape[:-1])
    result = (*leading, n // 2 if epilogue.gated else n)
    device = weight.packed.codes.device
    for name, tensor, shapes, dtypes in (
        ("x", x, [(*leading, k)], FLOATS),
        ("bias", bias, [(n,), (*leading, n)], FLOATS),
        ("residual", residual, [result], FLOATS),
        ("out", out, [result], (x.dtype,)),
    ):
        if tensor is None:
            continue
        if tuple(tensor.shape) not in shapes:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {' or '.join(map(str, shapes))}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on {device}, with the weight")
