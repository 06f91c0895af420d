"""Low-precision LLM kernels in Python."""

from . import nn, parallel, reference
from .attention.api import attention, merge_attention
from .attention.cache import KVCache
from .attention.rope import Rope
from .formats.fp8_tensor import FP8Tensor
from .formats.int_weight import IntWeight
from .formats.split_tensor import SplitTensor
from .gemm.api import linear
from .gemm.fp8.api import grouped_matmul, matmul, weight_gradient
from .models.load import load
from .models.quantize import quantize_model
from .moe.api import moe
from .moe.routing import Routing, combine, permute
from .nn.config import FP8Config, IntConfig
from .quantize.fp8.api import quantize_fp8
from .quantize.split.api import split_quantize
from .quantize.weights import quantize_weight

__all__ = [
    "FP8Config",
    "FP8Tensor",
    "IntConfig",
    "IntWeight",
    "KVCache",
    "Rope",
    "Routing",
    "SplitTensor",
    "attention",
    "combine",
    "grouped_matmul",
    "linear",
    "load",
    "matmul",
    "merge_attention",
    "moe",
    "nn",
    "parallel",
    "permute",
    "quantize_fp8",
    "quantize_model",
    "quantize_weight",
    "reference",
    "split_quantize",
    "weight_gradient",
]
