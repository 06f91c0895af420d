"""Quantised tensors and their layouts, in plain PyTorch."""
