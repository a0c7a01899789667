"""Times one cold call on one sentence of a pretrained model, and measures its peak memory.

    python benchmarks/one_sentence.py [MODEL...]    # needs what architectures.py does

Each call runs in a process of its own. Its time leaves out imports and loading the model.
"""

import resource
import subprocess
import sys
import time

import numpy as np
from architectures import MODELS

CALLS = ("input", "integrated", "intermediate", "norms")


def measure(name, call):
    import keras
    import tensorflow as tf

    import gradscope
    import gradscope.run.driver
    from gradscope.models.naming import Names

    model, *data = MODELS[name]()
    data = tf.nest.map_structure(lambda array: np.asarray(array)[:1], tuple(data))
    inner = [n for n, layer in Names(model).layers.items() if isinstance(layer, keras.layers.Dense)]
    function, options = {
        "input": (gradscope.input_gradients, {}),
        "integrated": (gradscope.input_gradients, {"method": "integrated"}),
        "intermediate": (gradscope.intermediate, {"layer": inner[len(inner) // 2]}),
        "norms": (gradscope.per_example, {"store": "norms"}),
    }[call]
    start, used = time.perf_counter(), time.process_time()
    function(model, data, **options)
    wall, used = time.perf_counter() - start, time.process_time() - used
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"| {name} | {call} | {wall:.1f} s | {used:.1f} s | {peak:.1f} GiB |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(*sys.argv[2:])
    else:
        print("| model | call | time | CPU time | peak memory |\n|---|---|---|---|---|", flush=True)
        for name in sys.argv[1:] or ("DistilBERT", "GPT-2"):
            for call in CALLS:
                subprocess.run([sys.executable, __file__, "--one", name, call], check=True)
