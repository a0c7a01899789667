"""Time and peak memory of EK-FAC influence, each in a process of its own.

    pip install . mlxtend torch kronfluence
    python benchmarks/ekfac_cost.py gradscope kronfluence
    python benchmarks/ekfac_cost.py CNN-dot CNN CNN-factors ResNet-18    # need only gradscope

The MLP has the sizes and rows of influence.py. All weights and data are random, which costs the
same. The columns are wall time, CPU time and peak memory. Times leave out imports.
"""

import atexit
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial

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


def cnn(method="ekfac", factors=None):
    """The convnet of Keras's MNIST example, on 4,500 rows and 4 queries."""
    import keras
    from keras import layers

    from gradscope import influence

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in (32, 64):
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    model.add(layers.Flatten())
    model.add(layers.Dense(10))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x = X.reshape(-1, 28, 28, 1)
    train, query = (x[:4500], Y[:4500]), (x[-4:], Y[-4:])
    options = {"factors": factors} if factors else {}
    return lambda: influence(model, train, query=query, method=method, **options)["scores"]


def cnn_with_factors():
    """Another process writes them, so that this one is cold too."""
    folder = tempfile.TemporaryDirectory()
    writer = multiprocessing.get_context("spawn").Process(target=write_factors, args=[folder.name])
    writer.start()
    writer.join()
    assert writer.exitcode == 0
    atexit.register(folder.cleanup)
    return cnn(factors=f"{folder.name}/factors")


def write_factors(folder):
    cnn(factors=f"{folder}/factors")()


def resnet(rows=64):
    """Rows of 224 × 224 pixels and 2 queries, over all 11.7 million weights of ResNet-18."""
    import keras
    from keras import layers

    from gradscope import influence

    def convolved(x, filters, size, stride):
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    keras.utils.set_random_seed(0)
    start = keras.Input((224, 224, 3))
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(convolved(start, 64, 7, 2)))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // x.shape[-1]
        inner = convolved(layers.ReLU()(convolved(x, filters, 3, stride)), filters, 3, 1)
        x = layers.ReLU()(inner + (x if stride == 1 else convolved(x, filters, 1, stride)))
    model = keras.Model(start, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = RANDOM.standard_normal((rows + 2, 224, 224, 3), "float32"), Y[: rows + 2]
    return lambda: influence(model, (x[2:], y[2:]), query=(x[:2], y[:2]), method="ekfac")["scores"]


RUNS = {
    "gradscope": gradscope_mlp,
    "kronfluence": kronfluence_mlp,
    "CNN-dot": partial(cnn, "dot"),
    "CNN": cnn,
    "CNN-factors": cnn_with_factors,
    "ResNet-18": resnet,
}

if __name__ == "__main__":
    if len(sys.argv) == 2:
        call, start, used = RUNS[sys.argv[1]](), time.perf_counter(), time.process_time()
        assert np.isfinite(call()).all()
        wall, used = time.perf_counter() - start, time.process_time() - used
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"| {sys.argv[1]} | {wall:.1f} s | {used:.1f} CPU s | {peak:.1f} GiB |")
    else:
        for name in sys.argv[1:] or RUNS:
            subprocess.run([sys.executable, __file__, name], check=True)
