"""Results that the commands wrote, and a maker of extreme ones."""

from pathlib import Path

import numpy as np

from gradscope.store import Writer

RELEASED = Path(__file__).parents[1] / "fixtures" / "format1"
LENET = {
    "conv1.kernel": (5, 5, 1, 6),
    "conv2.kernel": (5, 5, 6, 16),
    "dense1.kernel": (256, 120),
    "output_layer.kernel": (84, 10),
}


def per_example(
    path, weights=LENET, labels=("cat", "dog", "cat"), attrs=None, command="per-example"
):
    """For names, sizes and numbers that no small model gives."""
    rng = np.random.default_rng(0)
    rows = len(labels)
    root = {"command": command, "model": "a/model.keras", "data": "data.npz"}
    with Writer(path, rows=rows, attrs=root | {"objective": "loss"}) as writer:
        examples = {"loss": np.arange(rows, dtype="f") / 10, "index": np.arange(rows) + 5}
        examples["label"] = np.array(labels, dtype=object)
        writer.write_rows(0, {("examples", name): array for name, array in examples.items()})
        for i, (name, shape) in enumerate(weights.items()):
            values = rng.normal(size=(rows, *shape)).astype("f")
            norms = np.linalg.norm(values.reshape(rows, -1), axis=1)
            writer.write_rows(0, {("per_example", name): values, ("norms", name): norms})
            usual = {"weight_index": i, "source_shape": shape, "method": "rule: Dense"}
            usual["norm"] = np.linalg.norm(norms)
            writer.describe(("per_example", name), **usual | (attrs or {}).get(name, {}))
        writer.missing(("per_example", "base.bias"), "its layer is frozen.", (7,))
        writer.note("Read the labels from 'y'.")
        writer.warn("The pixels look unscaled.")
        return writer.commit()
