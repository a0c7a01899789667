"""Running the graph of one row on many rows."""
