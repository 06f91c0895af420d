"""Modules."""

from .grouped import GroupedLinear
from .linear import QuantizedLinear

__all__ = ["GroupedLinear", "QuantizedLinear"]
