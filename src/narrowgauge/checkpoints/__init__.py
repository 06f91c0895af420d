"""Quantised checkpoints: a reader for each format, and the writer. None of this needs transformers."""
