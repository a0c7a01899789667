"""Memory and speed of long runs, on LeNet-5 with --store norms: python benchmarks/scale.py

Each run is a whole `gradscope` process. Memory is that process's peak, without its workers and
the data file's cached pages. Needs Linux, psutil, Ray and 0.8 GB of disk.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

SAMPLE = Path(__file__).parents[1] / "sample_models" / "lenet5"


def write_data(path, rows):
    """The sample's digits, over and over, as bytes."""
    with np.load(SAMPLE / "data.npz") as sample:
        x, y = (sample["x"] * 255).round().astype("uint8"), sample["y"]
    np.savez(path, x=np.resize(x, (rows, *x.shape[1:])), y=np.resize(y, rows))


def measure(folder, rows, cores, workers=None):
    """The seconds and peak megabytes of one run, confined to this many cores."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    command = [
        *(sys.executable, "-m", "gradscope", "per-example", SAMPLE / "model.keras", "data.npz"),
        *("--scale=1/255", "--store=norms", f"--slice=0:{rows}", "--quiet"),
        *([f"--workers={workers}"] if workers else []),
    ]
    began, peak = time.perf_counter(), 0
    run = psutil.Popen(command, cwd=folder, preexec_fn=lambda: os.sched_setaffinity(0, allowed))
    while run.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = run.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    return time.perf_counter() - began, peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    few = rows // 10
    print(f"| run | cores | {few:,} rows | {rows:,} rows | rows a second, once started | peak MB |")
    print("|---|---|---|---|---|---|")
    rates = {}
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder, "data.npz"), rows)
        for name, cores, workers in [
            ("one process", 2, None),
            ("--workers 1", 1, 1),
            ("--workers 2", 2, 2),
        ]:
            (short, low), (long, high) = (measure(folder, n, cores, workers) for n in (few, rows))
            rate = (rows - few) / (long - short)  # the start-up cancels
            rates[workers] = rate, long
            print(
                f"| {name} | {cores} | {short:.1f} s | {long:.1f} s | {rate:,.0f} | "
                f"{low:.0f}, {high:.0f} |",
                flush=True,
            )
    print(
        f"\nTwo workers over one: {rates[2][0] / rates[1][0]:.2f}× once started, "
        f"{rates[1][1] / rates[2][1]:.2f}× for the whole command."
    )


if __name__ == "__main__":
    main()
