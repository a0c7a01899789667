"""`doctor`: what is wrong with a model's gradients, where, and what to try."""
