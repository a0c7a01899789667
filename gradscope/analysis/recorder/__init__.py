"""The flight recorder: from a failed `fit` to the step, the rows and the operation."""
