"""What GradientLogger adds to an epoch of LeNet-5: python benchmarks/callback.py

The difference between two trainings is mostly noise at this size. So the table gives the
time spent inside the callback, which is all of its cost: it has no thread of its own.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import gradscope

SAMPLE = Path(__file__).parents[1] / "sample_models" / "lenet5"
WARM_EPOCHS = 1


class Timed(gradscope.GradientLogger):
    inside = 0.0

    def on_train_batch_end(self, batch, logs=None):
        self._time(super().on_train_batch_end, batch)

    def on_epoch_begin(self, epoch, logs=None):
        self._time(super().on_epoch_begin, epoch)

    def on_epoch_end(self, epoch, logs=None):
        self._time(super().on_epoch_end, epoch)

    def _time(self, hook, number):
        start = time.perf_counter()
        hook(number)
        self.inside += time.perf_counter() - start


def epoch(model, x, y, batch_size, logger):
    """The seconds that one epoch takes, and those of them inside the callback.

    It is the second epoch of a `fit`, because the first also holds the record made as `fit` begins.
    """
    marks = []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append((time.perf_counter(), logger.inside if logger else 0))
    )
    callbacks = [logger, clock] if logger else [clock]
    model.fit(x, y, batch_size=batch_size, epochs=2, verbose=0, callbacks=callbacks)
    return np.subtract(marks[1], marks[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--probe", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=5)
    given = parser.parse_args()

    with np.load(SAMPLE / "data.npz") as file:  # repeated to the size asked for
        x, y = (file[key][np.arange(given.rows) % len(file["y"])] for key in "xy")
    probe = x[: given.probe], y[: given.probe]
    model = keras.models.load_model(SAMPLE / "model.keras")
    with tempfile.TemporaryDirectory() as folder:
        loggers = {
            "none": None,
            "events": Timed(probe, log_dir=f"{folder}/a"),
            "HDF5": Timed(probe, output=f"{folder}/b.h5"),
            "events and HDF5": Timed(probe, log_dir=f"{folder}/c", output=f"{folder}/c.h5"),
        }
        times = {name: [] for name in loggers}
        # In turns, so that a change in the machine's speed touches all alike.
        for _ in range(WARM_EPOCHS + given.epochs):
            for name, logger in loggers.items():
                times[name].append(epoch(model, x, y, given.batch_size, logger))
    medians = {
        name: [statistics.median(column) for column in zip(*pairs[WARM_EPOCHS:], strict=True)]
        for name, pairs in times.items()
    }
    plain = medians["none"][0]
    print(f"{given.rows:,} rows in batches of {given.batch_size}, {given.probe} probe rows\n")
    print("| logging | inside the callback | of an epoch |\n|---|---|---|")
    for name, (_, inside) in list(medians.items())[1:]:
        print(f"| {name} | {inside * 1e3:.1f} ms | {inside / plain:.1%} |")


if __name__ == "__main__":
    main()
