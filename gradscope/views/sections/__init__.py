"""Tables and sections that belong to no one kind of result."""
