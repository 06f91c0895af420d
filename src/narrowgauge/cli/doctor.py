"""Say which path this machine takes and what it lacks, and check each kernel's numbers."""

import argparse
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from .. import reference
from ..attention.api import attention, merge_attention
from ..attention.cache import KVCache
from ..attention.rope import Rope
from ..bench.timing import TOLERANCE, row_error
from ..gemm.api import linear
from ..gemm.fp8.api import grouped_matmul
from ..quantize.fp8.api import quantize_fp8
from ..quantize.weights import quantize_weight
from ..runtime.card import card

# Name, rows, weight shape and scheme. On an H100 they reach each kernel and each way of summing along K.
PRODUCTS: list[tuple[str, int, tuple[int, int], dict[str, Any]]] = [
    ("int4, 1 row", 1, (2048, 2048), {}),
    ("int8, 16 rows", 16, (1000, 1096), {"bits": 8, "group_size": None}),
    ("int4 with zero points, 32 rows", 32, (4096, 4096), {"group_size": 64, "symmetric": False}),
    ("int8, 4096 rows", 4096, (1024, 512), {"bits": 8, "group_size": None}),
    ("int4, 1024 rows", 1024, (1280, 8192), {}),
]


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def _missing_for_gpu() -> Iterator[str]:
    """Triton builds a small C extension to launch kernels."""
    if not importlib.util.find_spec("triton"):
        yield "Triton: pip install triton (Linux only)"
    if not any(shutil.which(name) for name in (os.environ.get("CC"), "gcc", "clang") if name):
        yield "a C compiler, which Triton needs: install gcc, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Python's headers, which Triton needs: install python3-dev (python3-devel on Fedora)"


def _path(device: str) -> str:
    if device == "cpu":
        why = "PyTorch sees no GPU" if torch.version.cuda else "this PyTorch is built without CUDA"
        return f"CPU ({why}): PyTorch's packed int8 and int4 products"
    if card(torch.cuda.current_device()).hopper:
        return f"{torch.cuda.get_device_name()}: the mma.sync kernel for few rows, the wgmma kernel for many"
    return f"{torch.cuda.get_device_name()}: the mma.sync kernel for few rows, dequantising and cuBLAS for many"


def _drawer(device: str) -> Callable[..., torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device=device).bfloat16()


def _linear_errors(device: str) -> Iterator[tuple[str, float]]:
    draw = _drawer(device)
    for index, (name, rows, (n, k), scheme) in enumerate(PRODUCTS if device == "cuda" else PRODUCTS[:3]):
        x, weight = draw(rows, k), quantize_weight(draw(n, k) * k**-0.5, **scheme)
        options: dict[str, Any] = {"bias": draw(n), "activation": "silu", "gated": True} if index > 1 else {}
        yield name, _error(linear, reference.linear, x, weight, **options)
    x, upstream = draw(64, k).requires_grad_(), draw(64, n)
    (gradient,) = torch.autograd.grad(linear(x, weight), x, upstream)
    yield "input gradient", row_error(gradient, upstream.float() @ weight.dequantize())


def _fp8_errors(device: str) -> Iterator[tuple[str, float]]:
    draw = _drawer(device)
    experts = quantize_fp8(draw(4, 1024, 1024), block=(128, 128))
    for rows, inputs in ((1, "16bit"), (128, "fp8")):
        yield f"FP8, {inputs} inputs", _error(linear, reference.linear, draw(rows, 1024), experts[0], inputs=inputs)
    tokens = quantize_fp8(draw(1000, 1024))
    yield "FP8, grouped", _error(grouped_matmul, reference.grouped_matmul, tokens, experts, [300, 0, 699, 1])


def _attention_errors(device: str) -> Iterator[tuple[str, float]]:
    draw = _drawer(device)
    lengths, rows = torch.tensor([1000, 300], device=device), torch.arange(2, device=device)[:, None]
    rope = Rope.from_theta(128, 1000, device=device)
    for name, dtype, new in (
        ("bf16 cache", torch.bfloat16, 1),
        ("int8 cache", torch.int8, 1),
        ("16 new tokens", torch.bfloat16, 16),
    ):
        cache = KVCache.allocate(2, 1000, 2, 128, dtype=dtype, page_size=16, device=device)
        k, v = draw(2, 2, 1000, 2, 128)
        cache.append(k, v, cache.slots(rows, torch.arange(1000, device=device)))
        q, fused = draw(2, new, 8, 128), {"append": tuple(draw(2, 2, new, 2, 128)), "rope": rope}
        yield f"attention, {name}", _error(attention, reference.attention, q, cache, lengths, **fused)
    yield "merge", _error(merge_attention, reference.merge_attention, draw(8, 4, 512), draw(8, 4).float())


def _error(op: Callable[..., Any], plain: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    result, expected = op(*arguments, **options), plain(*arguments, **options)
    return row_error(*((result[0], expected[0]) if isinstance(result, tuple) else (result, expected)))


def run(args: argparse.Namespace) -> int:
    for name in ("torch", "triton", "transformers"):
        found = importlib.util.find_spec(name)
        print(f"{name}: {importlib.import_module(name).__version__ if found else 'not installed'}")
    if not importlib.util.find_spec("transformers"):
        print("optional: `generate` and `load` need the extra `models`")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"path: {_path(device)}")
    missing = list(_missing_for_gpu())
    for item in missing:
        print(f"missing{'' if device == 'cuda' else ' for a GPU'}: {item}")
    if missing and device == "cuda":
        return 1
    wrong = 0
    for name, error in chain(_linear_errors(device), _fp8_errors(device), _attention_errors(device)):
        right = error <= TOLERANCE
        wrong += not right
        print(f"{'ok' if right else 'WRONG'}: {name} (worst row's relative error {error:.1e})", flush=True)
    return int(wrong > 0)
