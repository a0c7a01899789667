"""Time and peak memory of EK-FAC influence, each in a process of its own.

    pip install . mlxtend torch kronfluence
    python benchmarks/ekfac_cost.py gradscope kronfluence
    python benchmarks/ekfac_cost.py ResNet-18    # needs what architectures.py does

The MLP has the sizes and rows of influence.py, and random weights and data, which cost the same.
Times leave out imports.
"""

import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(5000, 784)).astype("float32"), RANDOM.integers(10, size=5000)


def gradscope_mlp():
    import keras

    from gradscope import influence

    hidden = [keras.layers.Dense(units, "relu") for units in (128, 64)]
    model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    train, query = (X[:4500], Y[:4500]), (X[4500:], Y[4500:])
    return lambda: influence(model, train, query=query, method="ekfac")["scores"]


def kronfluence_mlp():
    import torch
    from kronfluence.analyzer import Analyzer, prepare_model
    from kronfluence.task import Task
    from torch import nn

    class Classifying(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits = model(batch[0])
            labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0] if sample else batch[1]
            return nn.functional.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    model = nn.Sequential(
        nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    train, query = (
        torch.utils.data.TensorDataset(torch.tensor(X[rows]), torch.tensor(Y[rows]))
        for rows in np.s_[:4500, 4500:]
    )

    def call():
        with tempfile.TemporaryDirectory() as folder:
            task = Classifying()
            analyzer = Analyzer(
                "mlp",
                prepare_model(model, task),
                task,
                cpu=True,
                disable_tqdm=True,
                output_dir=folder,
            )
            analyzer.fit_all_factors("factors", train, per_device_batch_size=500)
            analyzer.compute_pairwise_scores(
                "scores", "factors", query, train, 500, per_device_train_batch_size=500
            )
            return analyzer.load_pairwise_scores("scores")["all_modules"].numpy()

    return call


def resnet():
    """64 rows of 224 × 224 pixels and 2 queries, over all 11.7 million weights."""
    from architectures import resnet18

    from gradscope import influence

    model, x, y = resnet18()
    rows = np.concatenate([np.roll(x, 9 * shift, 2) for shift in range(16)]), np.tile(y, 16)
    return lambda: influence(model, rows, query=(x[:2], y[:2]), method="ekfac")["scores"]


RUNS = {"gradscope": gradscope_mlp, "kronfluence": kronfluence_mlp, "ResNet-18": resnet}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        call, start = RUNS[sys.argv[1]](), time.perf_counter()
        assert np.isfinite(call()).all()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"| {sys.argv[1]} | {time.perf_counter() - start:.1f} s | {peak:.1f} GiB |")
    else:
        for name in sys.argv[1:] or RUNS:
            subprocess.run([sys.executable, __file__, name], check=True)
