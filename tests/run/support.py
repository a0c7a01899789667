import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np

SAMPLES = Path(__file__).parents[2] / "sample_models"


def save_problem(folder, rows, seed=0):
    """model.keras and data.npz. Wide rows, so that no check reads them all before the run."""
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, "tanh", name="hidden"), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((300,)), *layers])
    model.compile(loss="sparse_categorical_crossentropy")
    model.save(folder / "model.keras")
    random = np.random.default_rng(0)
    x, y = random.normal(size=(rows, 300)).astype("float32"), random.integers(3, size=rows)
    np.savez(folder / "data.npz", x=x, y=y)
    return x, y


class Watcher:
    """A run's progress. `actions` maps a count of finished rows to what happens there."""

    def __init__(self, actions=()):
        self.actions, self.notes = dict(actions), []

    def note(self, text):
        self.notes.append(text)

    def start(self, rows, nbytes, done):
        self.resumed = self.done = done
        self.advance(0)

    def advance(self, rows):
        self.done += rows
        self.actions.pop(self.done, lambda: None)()


def interrupt():
    raise KeyboardInterrupt


def assert_same(result, expected, exact=True):
    described, wanted = ({t["path"]: t for t in one.tensors} for one in (result, expected))
    assert list(result) == list(expected) and described.keys() == wanted.keys()
    assert result.warnings == expected.warnings
    for tensor in expected.tensors:
        mine, theirs = np.asarray(result[tensor["path"]]), np.asarray(expected[tensor["path"]])
        if exact or mine.dtype.kind != "f":
            np.testing.assert_array_equal(mine, theirs, tensor["path"], strict=True)
        else:  # another number of threads may add in another order
            rounding = 1e-5 * np.nanmax(np.abs(theirs), initial=0)
            np.testing.assert_allclose(mine, theirs, 0, rounding, err_msg=tensor["path"])
    if exact:
        np.testing.assert_equal(described, wanted)
        np.testing.assert_equal(result.records, expected.records)


def start(*arguments, **settings):
    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored

    command = [sys.executable, "-m", "gradscope", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, preexec_fn=prepare, **pipes, **settings)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)
