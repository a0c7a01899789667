"""A row's name, loss, label and prediction, in the words that a list of examples uses."""

from contextlib import suppress
from typing import TypeAlias

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.progress import Reporter
from gradscope.data import Batch, Data
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.run.loop import Loop, Rows
from gradscope.run.programs import as_arrays

Class: TypeAlias = int | str
Value: TypeAlias = Class | float | list[Class] | None


class Predictions:
    """About the first output that has labels. What is too large to say in a few words is None."""

    def __init__(self, engine: Engine, data: Data) -> None:
        self._engine, self._data, outputs = engine, data, engine.signature.outputs
        head = engine.signature.head or 0
        self._output = output = next((output for output in outputs if output.loss), outputs[head])
        self.is_brief = sum(size != 1 for size in output.shape) <= 1
        self.request = Request(outputs=self.is_brief)

    def losses(self, batch: Batch) -> np.ndarray:
        return np.asarray(self._engine.run(self.request, self._engine.feed(batch)).loss)

    def describe(self, data: Data, position: int) -> dict[str, Value]:
        [loss], [prediction] = self._run(data.read(position, position + 1))
        return self.labelled(data, position) | {"loss": float(loss), "prediction": prediction}

    def labelled(self, data: Data, position: int) -> dict[str, Value]:
        rows = data.index[position : position + 1]
        names, [label] = data.names(rows), self.labels(data, rows)
        named = {} if names is None else {"name": names[0]}
        return {"row": int(rows[0]), **named, "label": label}

    def wrong(self, data: Data, batch_size: int | None, progress: Reporter) -> np.ndarray:
        """The numbers of the rows that the model misclassifies."""
        if not (self._output.classes and self.is_brief and data.truth):
            lacking = (
                "labels whose classes are the model's"
                if self._output.classes and self.is_brief
                else "a model that gives one class a row"
            )
            raise GradscopeError.of("{--rows wrong} needs {}.\nGive row numbers instead.", lacking)
        size = (
            batch_size
            or self._engine.program(self.request, self._engine.feed(data.read(0, 1))).batch_size
        )

        def read(start: int, stop: int) -> tuple[Batch, list[Value]]:
            return data.read(start, stop), self.labels(data, data.index[start:stop])

        def step(given: tuple[Batch, list[Value]]) -> np.ndarray:
            batch, labels = given
            pairs = zip(labels, self._run(batch)[1], strict=True)
            return batch.index[[label is not None and label != got for label, got in pairs]]

        labelled = Rows(len(data), read, ahead=True)
        found = Loop(size, progress).each(step, labelled, "Finding the misclassified rows")
        if not len(rows := np.concatenate(found)):
            raise GradscopeError.of(
                "{--rows wrong} finds none: all {:,} rows are classified rightly.", len(data)
            )
        return rows

    def _run(self, batch: Batch) -> tuple[np.ndarray, list[Value]]:
        results = as_arrays(self._engine.run(self.request, self._engine.feed(batch)))
        outputs = results.outputs.get(self._output.name, np.full(len(batch), np.nan))
        return results.loss, [self._prediction(row.ravel()) for row in outputs]

    def labels(self, data: Data, rows: np.ndarray) -> list[Value]:
        if not (self.is_brief and data.truth and data.truth.array.dtype.kind in "biuf"):
            return [None] * len(rows)
        with suppress(GradscopeError):  # a row without a label, where none is needed
            return [self._label(row.ravel().astype(float)) for row in data.truth.array.take(rows)]
        return [self.labels(data, row)[0] for row in rows[:, None]] if len(rows) > 1 else [None]

    def _label(self, values: np.ndarray) -> Value:
        if not np.isfinite(values).all():
            return None
        if self._exclusive:
            return self._named(values.argmax() if len(values) > 1 else values[0])
        if self._binary and np.isin(values, (0, 1)).all():
            return self._switched(values == 1)
        return float(values[0]) if len(values) == 1 else None

    def _prediction(self, values: np.ndarray) -> Value:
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
        return bool(output.classes and not self._binary) or output.activation == "softmax"

    @property
    def _binary(self) -> bool:
        output = self._output
        sigmoid = bool(output.classes) and output.activation == "sigmoid"
        return output.loss == "binary" or (sigmoid and output.loss not in ("sparse", "categorical"))

    def _switched(self, on: np.ndarray) -> Value:
        """One yes or no is class 1 or 0. Several are the list of the classes that are on."""
        return self._named(on[0]) if len(on) == 1 else [self._named(n) for n in np.flatnonzero(on)]

    def _named(self, number: float | np.number) -> Class:
        names = self._data.class_names or ()
        return names[int(number)] if 0 <= number < len(names) else int(number)
