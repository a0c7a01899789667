"""How to say a size."""


def size_text(nbytes: float) -> str:
    """A size as people read it, such as 63.2 MB."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"
