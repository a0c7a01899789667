"""The device that TensorFlow computes on: its cores, its memory and its precision."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import tensorflow as tf

from gradscope.base import machine

_MOST_MAIN_MEMORY = 512 * 2**20  # larger batches are no faster on a CPU
_mutex = threading.Lock()
_tf32_was: list[bool] = []  # one for each open `full_precision`, in any thread


def on_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


def has_onednn() -> bool:
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    return bool(IsMklEnabled())


@cache
def cores() -> int:
    given = tf.config.threading.get_intra_op_parallelism_threads()
    return int(given or os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or machine.cores()


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "gradscope-core")


def memory() -> int:
    """The bytes that one batch may take."""
    if not on_cpu():
        return _memory_limit("GPU") // 4  # the rest is for weights, and for kernels' workspaces
    return min(_MOST_MAIN_MEMORY, host_memory())


def host_memory() -> int:
    """The bytes that one batch's results may take in main memory, wherever they were computed."""
    return machine.total_memory() // 8


@cache
def _memory_limit(kind: str) -> int:
    from tensorflow.python.client.device_lib import list_local_devices
    from tensorflow.python.eager.context import context

    # Without the process's own settings, this would open every card and take its memory.
    found = list_local_devices(context().config)
    return next(int(d.memory_limit) for d in found if d.device_type == kind)


def uses_tf32() -> bool:
    """Whether products in float32 may be rounded to 10 bits, as NVIDIA's are from Ampere on."""
    config = tf.config.experimental
    cards = map(config.get_device_details, tf.config.get_visible_devices("GPU"))
    return config.tensor_float_32_execution_enabled() and any(
        card.get("compute_capability", (0, 0)) >= (8, 0) for card in cards
    )


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn TF32 off. A GPU uses its 10 bits for some shapes only, so the batch would matter."""
    config = tf.config.experimental
    with _mutex:
        _tf32_was.append(config.tensor_float_32_execution_enabled())
        config.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _mutex:
            config.enable_tensor_float_32_execution(_tf32_was.pop())
