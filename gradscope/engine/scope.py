"""`Scope`: the engine one batch at a time, for a training loop."""

import warnings
from dataclasses import replace
from typing import Any

import tensorflow as tf

from gradscope.data import DataOptions, check_batch, open_source
from gradscope.engine.engine import Engine, engine_for
from gradscope.engine.graphs import Tensors
from gradscope.engine.request import Form, Request, check_reduction
from gradscope.engine.subject import Settings
from gradscope.errors import GradscopeError
from gradscope.models.loading import open_model
from gradscope.models.patterns import Patterns, choose_layers


class Scope:
    """Gradients of a model, as dicts from name to tensor.

    Each method is traced and verified on its first call with rows of a shape. After that it takes
    any number of rows, and always reads the model's current weights. A name with no gradient is
    left out of the dict: `missing` holds the reason, and `methods` how the others were computed.
    """

    def __init__(
        self,
        model: Any,
        loss: Any = None,
        weights: Patterns = None,
        *,
        of: str = "loss",
        from_logits: bool | None = None,
        training: bool = False,
        seed: int = 0,
        include_frozen: bool = False,
        code: str | None = None,
        trust: bool = False,
    ) -> None:
        self._opened = open_model(model, code=code, trust=trust)
        self._settings = Settings(of, loss, from_logits, training, seed)
        self._choice = weights, include_frozen
        self._weights: tuple[tuple[str, ...], dict[str, str]] | None = None
        self._engines: dict[Any, Engine] = {}
        self._rows_seen = 0
        self.missing: dict[str, str] = {}
        self.methods: dict[str, str] = {}

    def aggregate(
        self, x: Any, y: Any = None, sample_weight: Any = None, *, reduction: str = "mean"
    ) -> dict[str, tf.Tensor]:
        """One dense gradient for each weight, with the penalty's."""
        check_reduction(reduction)
        engine, feed = self._prepare(x, y, sample_weight)
        weights = self._chosen(engine)
        if reduction == "batch":
            found = _group(engine.as_one_batch(weights, feed), "aggregate")
            if len(found) < len(weights):
                self.missing |= _reasons(engine.program(Request(weights), feed).row.missing)
        else:
            found = self._for_weights(engine, feed, "sum")
            if reduction == "mean":
                found = {name: total / len(feed["index",]) for name, total in found.items()}
            for name, penalty in engine.penalty(weights, feed).items():
                found[name] = found[name] + penalty if name in found else penalty
        self.missing = {name: why for name, why in self.missing.items() if name not in found}
        return {name: found[name] for name in weights if name in found}

    def per_example(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, tf.Tensor]:
        """(N, *weight's shape) for each weight."""
        return self._for_weights(*self._prepare(x, y, sample_weight), "full")

    def norms(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, tf.Tensor]:
        """(N,) for each weight: the L2 norms of the per-example gradients."""
        return self._for_weights(*self._prepare(x, y, sample_weight), "norms")

    def intermediate(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        layers: Patterns = None,
        pre_activation: bool = False,
    ) -> dict[str, tf.Tensor]:
        """(N, *output's shape) for each layer."""
        engine, feed = self._prepare(x, y, sample_weight)
        chosen = tuple(choose_layers(engine.names, layers))
        request = Request(layers=chosen, pre_activation=pre_activation)
        return self._run(engine, request, feed, "intermediate")

    def input_gradients(
        self, x: Any, y: Any = None, sample_weight: Any = None
    ) -> dict[str, tf.Tensor]:
        """(N, *input's shape) for each input; for token ids, at the embedding's output."""
        engine, feed = self._prepare(x, y, sample_weight)
        return self._run(engine, Request(inputs=True), feed, "input")

    def _prepare(self, x: Any, y: Any, sample_weight: Any) -> tuple[Engine, Tensors]:
        if not tf.executing_eagerly():
            raise GradscopeError(
                "a Scope cannot be called inside a tf.function, because it checks real values.\n"
                "Call it outside: it compiles its own graph."
            )
        key = tuple(
            (tuple(getattr(part, "shape", ()))[1:], getattr(getattr(part, "dtype", 0), "name", ""))
            for part in tf.nest.flatten(x)
        )
        if key not in self._engines:
            source = open_source((x,) if y is None else (x, y), DataOptions())
            self._engines[key] = engine_for(self._opened, source, self._settings)
            for text in self._engines[key].warnings():
                warnings.warn(text, stacklevel=3)
        engine = self._engines[key]
        batch = check_batch(engine.signature, x, y, sample_weight)
        # Rows are numbered on from call to call, so that dropout never replays its masks.
        batch = replace(batch, index=batch.index + self._rows_seen)
        self._rows_seen += len(batch)
        self.missing = {}
        return engine, engine.feed(batch)

    def _chosen(self, engine: Engine) -> tuple[str, ...]:
        self._weights = self._weights or engine.weights(*self._choice)
        self.missing |= self._weights[1]
        return self._weights[0]

    def _for_weights(self, engine: Engine, feed: Tensors, form: Form) -> dict[str, tf.Tensor]:
        request = Request(self._chosen(engine), frozenset([form]))
        return self._run(engine, request, feed, "per_example" if form == "full" else form)

    def _run(self, engine: Engine, request: Request, feed: Tensors, group: str) -> dict[str, Any]:
        program = engine.program(request, feed)
        rows = len(feed["index",])
        program.prepare(feed)
        # Small results are made in pieces, so that a large batch needs no more memory.
        size = program.batch_size if group in ("sum", "norms") else rows
        if rows <= size:
            found = _group(program(feed), group)
        else:
            pieces = ({k: v[n : n + size] for k, v in feed.items()} for n in range(0, rows, size))
            parts = [_group(program(piece), group) for piece in pieces]
            join = tf.add_n if group == "sum" else lambda values: tf.concat(values, 0)
            found = {name: join([part[name] for part in parts]) for name in parts[0]}
        self.missing |= _reasons(program.row.missing)
        self.methods = {key[1]: how for key, how in program.methods.items() if key[-1] in found}
        return found


def _group(results: Tensors, group: str) -> dict[str, Any]:
    return {key[1]: value for key, value in results.items() if key[0] == group}


def _reasons(missing: Tensors) -> dict[str, str]:
    return {key[1]: reason for key, reason in missing.items()}
