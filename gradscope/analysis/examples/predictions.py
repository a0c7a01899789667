"""A row's loss, label and prediction, in the words that a list of examples uses."""

from typing import Any

import numpy as np

from gradscope.data import Batch, Data
from gradscope.engine.request import Request
from gradscope.run.job import as_arrays
from gradscope.run.setup import Setup


class Predictions:
    """About the first output that has labels. What is too large to say in a few words is None."""

    def __init__(self, setup: Setup) -> None:
        self._engine, self._names = setup.engine, setup.data.class_names
        outputs = self._engine.signature.outputs
        self._position = next((n for n, output in enumerate(outputs) if output.loss), 0)
        self._output = output = outputs[self._position]
        self._brief = sum(size != 1 for size in output.shape) <= 1
        self._program = setup.program(Request(outputs=self._brief))

    def losses(self, batch: Batch) -> np.ndarray:
        return np.asarray(self._program(self._engine.feed(batch)).loss)

    def describe(self, data: Data, position: int) -> dict[str, Any]:
        batch = data.read(position, position + 1)
        results = as_arrays(self._engine.run(self._program.request, self._engine.feed(batch)))
        output = results.outputs.get(self._output.name)
        return {
            "row": int(batch.index[0]),
            "loss": float(results.loss[0]),
            "label": self.label(batch),
            "prediction": None if output is None else self._prediction(output.ravel()),
        }

    def label(self, batch: Batch) -> Any:
        labels = batch.y[self._position]
        if labels is None or not self._brief or labels.dtype.kind not in "biuf":
            return None
        values = labels[0].ravel().astype(float)
        if not np.isfinite(values).all():
            return None
        if self._exclusive:
            return self._named(values.argmax() if len(values) > 1 else values[0])
        if self._binary and np.isin(values, (0, 1)).all():
            return self._switched(values == 1)
        return float(values[0]) if len(values) == 1 else None

    def _prediction(self, values: np.ndarray) -> Any:
        if not np.isfinite(values).all():
            return None
        if self._exclusive and len(values) > 1:
            return self._named(values.argmax())
        if self._binary:
            logits = self._output.from_logits and not self._output.activation
            return self._switched(values > (0 if logits else 0.5))
        return float(values[0]) if len(values) == 1 else None

    @property
    def _exclusive(self) -> bool:
        output = self._output
        return output.loss in ("sparse", "categorical") or output.activation == "softmax"

    @property
    def _binary(self) -> bool:
        return self._output.loss == "binary"

    def _switched(self, on: np.ndarray) -> Any:
        """One yes or no is class 1 or 0. Several are the list of the classes that are on."""
        return self._named(on[0]) if len(on) == 1 else [self._named(n) for n in np.flatnonzero(on)]

    def _named(self, number: Any) -> int | str:
        names = self._names or ()
        return names[int(number)] if 0 <= number < len(names) else int(number)
