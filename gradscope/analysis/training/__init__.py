"""Gradients over time: the callback and `track`."""
