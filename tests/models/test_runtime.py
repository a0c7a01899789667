"""Importing TensorFlow, in a process of its own."""

import os
import subprocess
import sys

import keras
import pytest

from gradscope.base.errors import GradscopeError
from gradscope.models.runtime import import_tensorflow
from tests.models.helpers import KERAS2

SCRIPT = """
import sys
from gradscope.models import loading, runtime

assert loading.is_model(sys.argv[1]) and "tensorflow" not in sys.modules
tf = runtime.import_tensorflow(quiet=True)
import keras
assert sys.modules.get("matplotlib", True)  # hidden only while Keras is imported

loading.open_model(sys.argv[1], optimizer=True)
tf.function(lambda x: x + 1, jit_compile=True)(tf.ones(2))
list(tf.data.Dataset.range(2))
keras.layers.Dense(1, input_shape=(2,))
print(keras.backend.backend(), file=sys.stderr)
"""


def test_quiet_leaves_only_our_own_words_and_overrides_the_backend():
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "GRADSCOPE_"))}
    command = [sys.executable, "-c", SCRIPT, KERAS2 / "cnn-tf2.10.1" / "saved_model"]
    done = subprocess.run(command, env=env | {"KERAS_BACKEND": "jax"}, capture_output=True)
    assert (done.stdout, done.stderr) == (b"", b"tensorflow\n")


def test_keras_already_on_another_backend(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(GradscopeError, match="already running on jax"):
        import_tensorflow()
