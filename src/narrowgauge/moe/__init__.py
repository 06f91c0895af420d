"""Mixtures of experts: routing rows, and the fused layer."""
