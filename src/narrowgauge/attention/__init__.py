"""Decode attention, its cache, RoPE, and the merging of partial results."""
