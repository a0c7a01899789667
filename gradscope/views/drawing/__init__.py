"""The blocks that a view is made of, with its charts and pictures."""
