"""Low-precision LLM kernels in Python."""

from . import nn, reference
from .attention.api import attention, merge_attention
from .attention.cache import KVCache
from .attention.rope import Rope
from .formats.int_weight import IntWeight
from .gemm.api import linear
from .models.load import load
from .models.quantize import quantize_model
from .nn.config import IntConfig
from .quantize.weights import quantize_weight

__all__ = [
    "IntConfig",
    "IntWeight",
    "KVCache",
    "Rope",
    "attention",
    "linear",
    "load",
    "merge_attention",
    "nn",
    "quantize_model",
    "quantize_weight",
    "reference",
]
