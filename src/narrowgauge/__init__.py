"""Low-precision LLM kernels in Python."""

from .formats.int_weight import IntWeight
from .gemm.api import linear

__all__ = ["IntWeight", "linear"]
