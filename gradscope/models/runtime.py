"""Importing TensorFlow: on the right Keras backend and, for the command line, without its noise."""

import contextlib
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from gradscope.base.errors import GradscopeError

_NOISY_MODULES = r"(keras|keras_hub|tf_keras|tensorflow|google\.protobuf)(\.|$)"


def import_tensorflow(quiet: bool = False) -> Any:
    """Import TensorFlow and Keras, and return the `tensorflow` module.

    `quiet` is for processes that gradscope owns: it silences both libraries for good, unless
    GRADSCOPE_DEBUG=1, and takes GPU memory only as needed.
    """
    silent = quiet and os.environ.get("GRADSCOPE_DEBUG") != "1"
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "tensorflow"  # outranks keras.json
    if silent:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with contextlib.ExitStack() as stack:
        if silent:
            stack.enter_context(without_stderr())
        if quiet and "tensorflow" not in sys.modules:
            stack.enter_context(_quick_imports())
        import tensorflow as tf

        if quiet:
            for gpu in tf.config.list_physical_devices("GPU"):
                with contextlib.suppress(RuntimeError, ValueError):  # already set up
                    tf.config.experimental.set_memory_growth(gpu, True)
        import keras
    if silent:
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module=_NOISY_MODULES)
    if version_numbers(keras.__version__) < (3, 10):
        raise GradscopeError(
            f"this is Keras {keras.__version__}, and gradscope needs 3.10 or later, with "
            "TensorFlow 2.18 or later.\nUpgrade: pip install 'keras>=3.10' 'tensorflow>=2.18'"
        )
    if keras.backend.backend() != "tensorflow":
        raise GradscopeError(
            f"Keras is already running on {keras.backend.backend()}, but gradscope needs its "
            "TensorFlow backend.\nSet KERAS_BACKEND=tensorflow before Keras is first imported."
        )
    return tf


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3]) or (0,)


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    """Save about a third of the import: collect no garbage, and skip Keras's optional helpers."""
    # Keras imports these, where installed, for its scikit-learn wrappers and image galleries.
    hidden = [name for name in ("sklearn", "matplotlib") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # modules live for good, so later collections need not visit them
        gc.enable()
        for name in hidden:
            del sys.modules[name]


@contextlib.contextmanager
def without_stderr() -> Iterator[None]:
    """Drop what native code writes to stderr before it has read its log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
