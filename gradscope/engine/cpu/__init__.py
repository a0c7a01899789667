"""What is faster on a CPU alone."""
