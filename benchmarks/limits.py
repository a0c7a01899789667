"""Measures how close gradscope comes to its limits: last-layer cost, memory, the whole command.

python benchmarks/limits.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import data

MODEL = Path(__file__).parents[1] / "sample_models" / "lenet5" / "model.keras"
REPEATS = 5


def timed(*arguments):
    """Seconds and peak resident megabytes of a Python process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6


def per_example(folder, rows, *options):
    source, output = folder / f"{rows}.npz", folder / "out.h5"
    if not source.exists():
        x, y = data("lenet", rows)
        np.savez(source, x=x, y=y)
    output.unlink(missing_ok=True)
    os.sync()
    return timed("-m", "gradscope", "per-example", MODEL, source, "-o", output, "--quiet", *options)


def plain_write(path, size):
    block = os.urandom(16 * 2**20)
    os.sync()
    began = time.perf_counter()
    with open(path, "wb") as file:
        for start in range(0, size, len(block)):
            file.write(memoryview(block)[: size - start])
    seconds = time.perf_counter() - began
    path.unlink()
    return seconds


def whole_command(folder):
    rounds = []
    for _ in range(REPEATS):
        ours = per_example(folder, 5000)[0]
        size = (folder / "out.h5").stat().st_size
        (folder / "out.h5").unlink()
        # The import is timed without Python's slow teardown, which the command skips too.
        importing = timed("-c", "import os, tensorflow; os._exit(0)")[0]
        rounds.append((ours, importing, plain_write(folder / "plain", size)))
    ours, importing, writing = map(statistics.median, zip(*rounds, strict=True))
    row(
        f"`per-example` on 5,000 LeNet-5 rows ({size / 1e6:.0f} MB)",
        f"{ours:.1f} s",
        f"import {importing:.1f} s + plain write {writing:.1f} s",
        ours / (importing + writing),
    )


def growth(folder):
    for store, rows in (("full", 2000), ("norms", 20000)):
        few, many = (per_example(folder, n, "--store", store) for n in (rows, 10 * rows))
        what = f"`--store {store}`, {10 * rows:,} rows against {rows:,}"
        row(f"{what}: peak memory", f"{many[1]:.0f} MB", f"{few[1]:.0f} MB", many[1] / few[1])
        row(f"{what}: time", f"{many[0]:.1f} s", f"{few[0]:.1f} s", many[0] / few[0])


def last_layer():
    import keras
    import tensorflow as tf
    from peers import milliseconds, tape_gradients

    import gradscope

    x, y = data("mlp")
    hidden = [keras.layers.Dense(512, "relu") for _ in range(12)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(100)])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    scope, batch = gradscope.Scope(model, weights="last"), tf.function(tape_gradients)
    ours = milliseconds(lambda: scope.per_example(x, y).values())
    theirs = milliseconds(lambda: batch(model, x, y))
    what = "`weights='last'` on 12 × Dense(512) and Dense(100), 128 rows"
    row(what, f"{ours:.1f} ms", f"one batch gradient {theirs:.1f} ms", ours / theirs)


def row(what, ours, against, ratio):
    print(f"| {what} | {ours} | {against} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    print("| what | gradscope | against | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        whole_command(Path(name))
        growth(Path(name))
    last_layer()
