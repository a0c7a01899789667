"""The cores and the memory that this process may use."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

# A container's limit, its use, and the statistic for the file cache that it can drop.
_CGROUPS = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def cores() -> int:
    process = psutil.Process()
    has_affinity = hasattr(process, "cpu_affinity")  # macOS has none
    return len(process.cpu_affinity()) if has_affinity else psutil.cpu_count() or 1


def total_memory() -> int:
    return psutil.virtual_memory().total


def available_memory() -> int:
    bounds = [psutil.virtual_memory().available]
    # psutil sees the host, but a process is killed at its container's limit.
    for name, limit, used, cache in _CGROUPS:
        folder = Path("/sys/fs/cgroup", name)
        with suppress(OSError, ValueError):
            free = int((folder / limit).read_text()) - int((folder / used).read_text())
            [spare] = re.findall(rf"(?m)^{cache} (\d+)", (folder / "memory.stat").read_text())
            bounds.append(free + int(spare))
    return max(0, min(bounds))
