"""`split_quantize`."""
