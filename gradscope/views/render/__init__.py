"""Drawing blocks: in a terminal, as HTML, and charts as a matplotlib figure."""
