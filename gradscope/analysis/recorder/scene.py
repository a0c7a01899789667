"""One recorded step under doctor's instruments: its batch, and the model just before it."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.evidence import float_arrays, row_sizes
from gradscope.analysis.doctor.operations import OperationTrace
from gradscope.analysis.doctor.origins import Start, find_start
from gradscope.analysis.recorder.replay import Replay
from gradscope.analysis.recorder.tape import is_finite
from gradscope.base.errors import GradscopeError
from gradscope.base.options import parse
from gradscope.engine.engine import Engine
from gradscope.engine.request import Request
from gradscope.models.losses import overrides
from gradscope.run.programs import run_whole
from gradscope.run.setup import Setup

_OVER_MEDIAN, _OF_LARGEST, _ODD_VALUES = 20, 0.05, 25
_ODD_WEIGHTS = 1000  # those of classes are seldom further apart


class Scene:
    def __init__(self, replay: Replay, step: int) -> None:
        self._replay, self.step, model = replay, step, replay.model
        batch = replay.batch(step)
        data = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
        options = parse(
            {"training": True, "of": "step" if overrides(model, "train_step") else "loss"}
        )
        try:
            self.setup = Setup(model, data, options, any_labels=True)
        except GradscopeError:  # a step that cannot be followed may still have a compiled loss
            self.setup = Setup(model, data, parse({"training": True}), any_labels=True)
        self.engine, self.rows = self.setup.engine, len(self.setup.data)
        self._weights = tuple(
            n for n, weight in self.engine.names.weights.items() if weight.trainable
        )

    @cached_property
    def start(self) -> Start | None:
        """Of a NaN, with the step's own dropout and batch statistics."""
        self._replay.seek(self.step)
        feed, xla = self.setup.whole(), bool(self._replay.model.jit_compile)
        trace = OperationTrace(self.engine.objective, self._weights, feed, as_step=True, xla=xla)
        return find_start(trace(feed), self._weights)

    def is_sound_in_inference(self, step: int) -> bool:
        """These rows, with the weights as they were before that step."""
        network = self.engine.network
        if network.settings.of == "step":
            return False
        self._replay.seek(step)
        plain = Engine(network.model, network.example, replace(network.settings, training=False))
        found = plain.as_one_batch(self._weights, self.setup.whole())
        return all(map(is_finite, (found.loss, *found.gradients.values())))

    def suspects(self) -> list[list[int]]:
        """The rows whose gradient dwarfs the others', by position: the largest, and then all."""
        self._replay.seek(self.step)
        with suppress(GradscopeError):
            request = Request(self._weights, frozenset(["norms"]))
            parts = run_whole(self.engine, request, self.setup.whole()).norms.values()
            norms = np.nan_to_num(np.hypot.reduce(np.array([*parts], float)), nan=np.inf)
            wide = _OVER_MEDIAN * np.median(norms)
            bars = max(wide, _OF_LARGEST * norms.max()), wide
            counts = sorted({int((norms >= bar).sum()) for bar in bars})
            return [np.argsort(-norms)[:n].tolist() for n in counts if 0 < n <= self.rows / 2]
        return []

    def odd_values(
        self, positions: list[int], usual: "Scene | None" = None
    ) -> tuple[str, str] | None:
        """The array in which these rows far exceed the others, or those of `usual`, and how."""
        others = usual or self
        arrays = float_arrays(others.engine.signature, others.setup.first(others.rows))
        for key, values in float_arrays(self.engine.signature, self.setup.first(self.rows)).items():
            rest = row_sizes(arrays[key] if usual else np.delete(values, positions, axis=0))
            own = values[positions].ravel()
            extreme = own[np.abs(own).argmax()]
            factor = _ODD_WEIGHTS if key[0] == "sample weights" else _ODD_VALUES
            if rest.size and abs(extreme) > factor * (usual_size := np.quantile(rest, 0.75)) > 0:
                array = f"input '{key[1]}'" if key[0] == "input" else f"the {key[0]}"
                return key[1], f"{extreme:.4g} in {array}, where most stay under {usual_size:.3g}"
        return None

    def without(self, positions: list[int]) -> object:
        """The batch with other rows of it in their place, so that all else stays the same."""
        chosen = np.arange(self.rows)
        chosen[positions] = np.resize(np.delete(chosen, positions), len(positions))
        batch = self._replay.batch(self.step)
        return tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, chosen), batch)
