"""Products with FP8 operands."""
