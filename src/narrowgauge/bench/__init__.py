"""Timing our ops beside their peers, on the card at hand."""
