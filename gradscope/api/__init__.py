"""Each command, declared once: its signature, help and checks. It imports nothing heavy."""
