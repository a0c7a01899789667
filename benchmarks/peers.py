"""Times Scope.per_example and Scope.norms beside other ways to per-example gradients.

    pip install . jax torch opacus
    python benchmarks/peers.py [WORKLOAD...]

Each contender runs warm in a process of its own, from NumPy arrays to finished results. A time is
the median of the calls in one second (at least three), and the better of two rounds.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
from workloads import WORKLOADS, data, keras_model

ROUNDS, SECONDS = 2, 1.0


def gradscope_scope(name, norms):
    import gradscope

    scope, (x, y) = gradscope.Scope(keras_model(name)), data(name)
    return lambda: list((scope.norms if norms else scope.per_example)(x, y).values())


def tape_gradients(model, x, y):
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = model.loss(y, model(x))
    return [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_weights)]


def batch_gradient(name, norms=False):
    import tensorflow as tf

    return partial(tf.function(partial(tape_gradients, keras_model(name))), *data(name))


def tensorflow_map(vectorized, name, norms):
    import tensorflow as tf

    model = keras_model(name)

    def one(row):
        gradients = tape_gradients(model, row[0][None], row[1][None])
        return [tf.sqrt(tf.reduce_sum(g * g)) for g in gradients] if norms else gradients

    loop = partial(tf.map_fn, fn_output_signature=[tf.float32] * len(model.trainable_weights))
    mapper = tf.vectorized_map if vectorized else loop
    return partial(tf.function(lambda x, y: mapper(one, (x, y))), *data(name))


def jax_vmap(name, norms):
    import jax

    model, (x, y) = keras_model(name), data(name)
    weights = [variable.value for variable in model.trainable_variables]
    others = [variable.value for variable in model.non_trainable_variables]

    def loss(weights, x, y):
        return model.loss(y[None], model.stateless_call(weights, others, x[None])[0])

    def one(weights, x, y):
        gradients = jax.grad(loss)(weights, x, y)
        return [jax.numpy.sqrt((g * g).sum()) for g in gradients] if norms else gradients

    mapped = jax.jit(jax.vmap(one, in_axes=(None, 0, 0)))
    return lambda: jax.block_until_ready(mapped(weights, x, y))


def in_torch(function, name, norms):
    import torch_peers

    return getattr(torch_peers, function)(name, norms)


PEERS = {
    "vectorized_map": partial(tensorflow_map, True),
    "mapped loop": partial(tensorflow_map, False),
    "JAX": jax_vmap,
    "torch.func": partial(in_torch, "torch_func"),
    "Opacus": partial(in_torch, "opacus"),
}
CONTENDERS = {"batch": batch_gradient, "gradscope": gradscope_scope, **PEERS}


def milliseconds(call):
    for _ in range(3):
        call()
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        results = [
            np.asarray(result.detach() if hasattr(result, "detach") else result)
            for result in call()
        ]
        times.append(time.perf_counter() - began)
        del results
    return 1000 * statistics.median(times)


def measure(contender, name):
    """(full, norms) in a new process. A contender that fails gets infinity."""
    backend = "jax" if contender == "JAX" else "tensorflow"
    done = subprocess.run(
        [sys.executable, __file__, "--one", contender, name],
        env=os.environ | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(f"{contender} fails on {name}: {done.stderr.strip()[-200:]}", file=sys.stderr)
        return [np.inf, np.inf]
    return json.loads(done.stdout.splitlines()[-1])


def cell(value):
    return "fails" if value == np.inf else f"{value:.1f}" if value < 20 else f"{value:.0f}"


def main(names):
    print("| workload | result | one batch gradient | gradscope |", " | ".join(PEERS), "| ratio |")
    print("|---" * (len(PEERS) + 5) + "|")
    for name in names:
        rounds = [[measure(contender, name) for contender in CONTENDERS] for _ in range(ROUNDS)]
        for result, times in zip(("full", "norms"), np.min(rounds, axis=0).T, strict=True):
            ratio = f"{times[1] / times[2:].min():.2f}"
            print(
                "|",
                " | ".join([WORKLOADS[name][0], result, *map(cell, times), ratio]),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        make = partial(CONTENDERS[sys.argv[2]], sys.argv[3])
        print(json.dumps([milliseconds(make(norms)) for norms in (False, True)]))
    else:
        main(sys.argv[1:] or WORKLOADS)
