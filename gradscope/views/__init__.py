"""Tables, progress and the HTML report."""
