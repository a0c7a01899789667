"""The name by which analysis/shapes.py imports BatchGradients."""

from gradscope.engine.trace.batch import BatchGradients

Whole = BatchGradients
