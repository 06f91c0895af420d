"""The kernels for FP8 operands."""
