"""Tracing one row: the model, its objective, its gradients, and what they show."""
