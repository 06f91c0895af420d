"""Whole models. transformers is imported only when a model is loaded."""
