"""One forward pass and one tape, read at different places."""
