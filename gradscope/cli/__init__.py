"""The commands: parse, call the function of the same name, print."""
