"""How much room there is, and how to say a size."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

# A container's limit, its use, and the statistic for the file cache that it can drop.
_CGROUPS = [
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
]


def size_text(nbytes: float) -> str:
    """A size as people read it, such as 63.2 MB."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def available_memory() -> int:
    """The bytes that this process can still take, as far as the system says."""
    bounds = [sys.maxsize]
    with suppress(AttributeError, OSError, ValueError):
        bounds.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        bounds.append(_statistic(Path("/proc/meminfo"), "MemAvailable:") * 1024)
    for folder, limit, used, cache in _CGROUPS:
        with suppress(OSError, ValueError):
            free = int(Path(folder, limit).read_text()) - int(Path(folder, used).read_text())
            bounds.append(free + _statistic(Path(folder, "memory.stat"), cache))
    return max(0, min(bounds))


def _statistic(path: Path, name: str) -> int:
    [value] = re.findall(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(value)
