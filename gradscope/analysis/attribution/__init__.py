"""What `input` and `intermediate` can make of a gradient, beyond storing it."""
