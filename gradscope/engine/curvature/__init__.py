"""Second derivatives, written as gradients so that the engine gives them like any other."""
