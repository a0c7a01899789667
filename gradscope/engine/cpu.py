"""The cores that TensorFlow may use, and a thread for each."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import tensorflow as tf


def on_cpu() -> bool:
    return not tf.config.get_visible_devices("GPU")


@cache
def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    given = tf.config.threading.get_intra_op_parallelism_threads()
    return int(given or os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or allowed or 1


@cache
def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "gradscope-core")
