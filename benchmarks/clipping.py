"""Times the sum of clipped gradients beside one batch gradient and Opacus's ghost clipping.

    pip install . torch opacus
    python benchmarks/clipping.py

Timed as in peers.py. Opacus adds no noise and takes no step.
"""

import subprocess
import sys

from peers import ROUNDS, batch_gradient, cell, milliseconds
from workloads import WORKLOADS, data, keras_model

NAMES = ("lenet", "mlp", "lstm", "transformer")


def gradscope_clip(name):
    import gradscope

    scope, (x, y) = gradscope.Scope(keras_model(name)), data(name)
    return lambda: list(scope.aggregate(x, y, reduction="sum", clip=1.0).values())


def opacus_clip(name):
    import torch_peers

    return torch_peers.opacus_clipped(name)


CONTENDERS = {"batch": batch_gradient, "gradscope": gradscope_clip, "Opacus": opacus_clip}


def measure(contender):
    done = subprocess.run([sys.executable, __file__, contender], stdout=subprocess.PIPE, check=True)
    return list(map(float, done.stdout.split()[-len(NAMES) :]))


def main():
    rounds = [[measure(contender) for contender in CONTENDERS] for _ in range(ROUNDS)]
    print("| workload | one batch gradient | gradscope | Opacus | over the batch | over Opacus |")
    print("|---" * 6 + "|")
    for number, name in enumerate(NAMES):
        batch, ours, theirs = (min(r[n][number] for r in rounds) for n in range(3))
        cells = [*map(cell, (batch, ours, theirs)), f"{ours / batch:.2f}", f"{ours / theirs:.2f}"]
        print("|", " | ".join([WORKLOADS[name][0], *cells]), "|")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*(milliseconds(CONTENDERS[sys.argv[1]](name)) for name in NAMES))
    else:
        main()
