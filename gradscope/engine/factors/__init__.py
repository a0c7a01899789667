"""A weight's per-example gradient as factors, and each form of result made from them."""
