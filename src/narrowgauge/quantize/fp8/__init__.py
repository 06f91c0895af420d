"""`quantize_fp8`."""
