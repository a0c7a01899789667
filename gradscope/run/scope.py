"""`Scope`: the engine one batch at a time, for a training loop."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, ParamSpec, get_args

import numpy as np
import tensorflow as tf

from gradscope.base.errors import GradscopeError, check_choice
from gradscope.base.messages import with_keywords
from gradscope.base.options import Flag, Keys, Matrix, Model, Patterns, Reduction, parse
from gradscope.base.public import keyword_errors, public
from gradscope.base.spec import check_reduction
from gradscope.data import DataOptions, check_batch, open_source
from gradscope.data.arrays import as_text, is_text
from gradscope.data.live import to_group
from gradscope.data.matching import members
from gradscope.engine.engine import Engine, clipping
from gradscope.engine.graphs import outermost
from gradscope.engine.program import Program
from gradscope.engine.request import Form, Request, Results
from gradscope.models.changes import Fingerprint
from gradscope.models.failures import OutOfMemory
from gradscope.models.forward import Feed
from gradscope.models.loading import open_model
from gradscope.models.patterns import choose_layers, choose_weights
from gradscope.run import caveats
from gradscope.run.binding import engine_for, preprocessor_of
from gradscope.run.coupling import refuse_rows
from gradscope.run.loop import feed_rows
from gradscope.run.options import settings, unused
from gradscope.run.programs import in_parts, missing_sites, no_gradient, sized, varying_sites
from gradscope.run.symbolic import as_symbolic, check_precision, stand_ins, symbolic_feed

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_LEAST_COMPILED_ROWS = 16
_SETTINGS = {"of", "head", "at", "against", "classes", "vocabulary", "loss", "from_logits"}
_SETTINGS |= {"training", "seed"}

Tensors = dict[str, tf.Tensor]
Arguments = ParamSpec("Arguments")
Method = Callable[Concatenate["Scope", Arguments], Tensors]


def _public(method: Method[Arguments]) -> Method[Arguments]:
    """Follow the model, and keep AutoGraph out."""

    @tf.autograph.experimental.do_not_convert
    @wraps(method)
    def call(self: "Scope", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensors:
        with self._following():
            return method(self, *args, **kwargs)

    return call


class Scope:
    """Gradients of a model, as dicts from name to tensor.

    Each method is traced on its first call with rows of a shape. After that it takes any number of
    rows, and follows the model as it changes. A name with no gradient is left out of the dict:
    `missing` holds the reason. `methods` says how the others were computed, and `slow` why, for
    those that took a slower method.
    """

    @public
    def __init__(
        self,
        model: Model,
        loss: object = None,
        weights: Patterns = None,
        *,
        of: str | Callable[..., object] = "loss",
        head: str | None = None,
        at: object = None,
        against: str | int | None = None,
        classes: Keys | None = None,
        vocabulary: Keys | None = None,
        from_logits: bool | None = None,
        training: bool = False,
        seed: int = 0,
        include_frozen: bool = False,
        code: str | None = None,
        trust: bool = False,
    ) -> None:
        """Nothing is traced until a method is called."""
        self._opened = open_model(model, code=code, trust=trust)
        self._options = parse({name: v for name, v in locals().items() if name in _SETTINGS})
        self._settings = settings(self._options)
        self._choice = weights, include_frozen
        self._weights: tuple[tuple[str, ...], dict[str, str]] | None = None
        self._engines: dict[Hashable, Engine] = {}
        self._fingerprint: Fingerprint | None = None
        self._used: set[Program] = set()
        # Rows are numbered on from call to call, so that dropout never replays its masks.
        self._rows_seen = outermost(lambda: tf.Variable(0, trainable=False, dtype=tf.int64))
        self.missing: dict[str, str] = {}
        self.methods: dict[str, str] = {}
        self.slow: dict[str, str] = {}
        self._shortened: tf.Tensor | None = None

    @property
    def clipped(self) -> tf.Tensor | None:
        """The share of the examples whose gradients the last `aggregate(clip=)` shortened."""
        cut = self._shortened
        return None if cut is None else tf.reduce_mean(tf.cast(cut, tf.float32))

    @_public
    def aggregate(
        self,
        x: object,
        y: object = None,
        sample_weight: object = None,
        *,
        reduction: Reduction = "mean",
        clip: float | tf.Tensor | None = None,
    ) -> Tensors:
        """One dense gradient for each weight, with the penalty's.

        `clip` first shortens each example's gradient to at most that norm over the chosen weights.
        """
        check_reduction(reduction, clip is not None)
        Flag(above=0).check("clip", None if tf.is_tensor(clip) else clip)
        engine, feed = self._prepare(x, y, sample_weight)
        weights = self._chosen(engine)
        if reduction == "batch":
            found = engine.as_one_batch(weights, feed).gradients
            if len(found) < len(weights):
                self.missing |= no_gradient(engine.program(Request(weights), feed))
        else:
            results = self._for_weights(engine, clipping(feed, clip), "sum")
            found, self._shortened = results.sums, results.clip
            if reduction == "mean":
                rows = tf.cast(tf.size(feed.index), engine.network.dtype)
                found = {name: total / rows for name, total in found.items()}
            for name, penalty in engine.penalty(weights, feed).items():
                found[name] = found[name] + penalty if name in found else penalty
        self.missing = {name: why for name, why in self.missing.items() if name not in found}
        return {name: found[name] for name in weights if name in found}

    @_public
    def per_example(self, x: object, y: object = None, sample_weight: object = None) -> Tensors:
        """(N, *weight's shape) for each weight."""
        found = self._for_weights(*self._prepare(x, y, sample_weight), "full").per_example
        return {name: found[name] for name in self.methods}

    @_public
    def norms(self, x: object, y: object = None, sample_weight: object = None) -> Tensors:
        """(N,) for each weight: the L2 norms of the per-example gradients."""
        return self._for_weights(*self._prepare(x, y, sample_weight), "norms").norms

    @_public
    def intermediate(
        self,
        x: object,
        y: object = None,
        sample_weight: object = None,
        *,
        layers: Patterns = None,
        pre_activation: bool = False,
    ) -> Tensors:
        """(N, *output's shape) for each layer."""
        engine, feed = self._prepare(x, y, sample_weight)
        chosen = tuple(choose_layers(engine.names, layers))
        return self._at_sites(engine, feed, Request(layers=chosen, pre_activation=pre_activation))

    @_public
    def input_gradients(self, x: object, y: object = None, sample_weight: object = None) -> Tensors:
        """(N, *input's shape) for each input; for token ids, at the embedding's output."""
        return self._at_sites(*self._prepare(x, y, sample_weight), Request(inputs=True))

    def operator(
        self, x: object, y: object = None, sample_weight: object = None, matrix: Matrix = "hessian"
    ) -> "LinearOperator":
        """The Hessian or the Gauss-Newton matrix over these rows, at the current weights.

        It acts on the chosen weights, flattened and joined in model order.
        """
        from gradscope.run.operators import Operator, stand_in  # SciPy takes a while to import

        with self._following():
            check_choice("matrix", matrix, get_args(Matrix))
            engine, feed = self._prepare(x, y, sample_weight)
            first = engine.program(Request(self._chosen(engine), frozenset(["sum"])), feed)
            refuse_rows(engine, first.plan, feed)
            if matrix == "ggn" and (text := stand_in(engine, feed)):
                warnings.warn(text, stacklevel=2)
            return Operator(engine, self._chosen(engine), matrix, feed_rows(feed))

    @contextmanager
    def _following(self) -> Iterator[None]:
        """Trace again if the model has changed since the last call."""
        if self._fingerprint and self._fingerprint.has_changed():
            self._engines, self._weights, self._used = {}, None, set()
        try:
            with keyword_errors():
                yield
        finally:
            # Tracing calls the model, which may change itself: by counting its calls, say.
            if self._engines and (not self._fingerprint or self._fingerprint.has_changed()):
                self._fingerprint = Fingerprint(next(iter(self._engines.values())).names.everything)

    def _prepare(self, x: object, y: object, sample_weight: object) -> tuple[Engine, Feed]:
        check_precision()
        symbolic = as_symbolic((x, y, sample_weight))
        with tf.init_scope():
            if symbolic:
                x, y, sample_weight = stand_ins(symbolic)
            elif (
                (preprocessor := preprocessor_of(self._opened.model, self._settings))
                and not isinstance(x, dict)
                and is_text((texts := np.asarray(x)).dtype)
            ):
                x, *own = preprocessor([*map(as_text, texts.ravel())])
                y, sample_weight = [*own, *[y, sample_weight][len(own) :]]
            engine = self._engine(x, y)
            if not symbolic:
                feed = engine.feed(check_batch(engine.signature, x, y, sample_weight))
        if symbolic:
            feed = symbolic_feed(engine.signature, *symbolic)
        if engine.structure.seeded:
            rows = tf.size(feed.index, tf.int64)
            feed = replace(feed, index=feed.index + (self._rows_seen.assign_add(rows) - rows))
        self.missing = {}
        return engine, feed

    def _engine(self, x: object, y: object) -> Engine:
        fields = members(to_group(x, "x"))
        key = tuple((field.array.shape[1:], field.array.dtype) for field in fields)
        if key not in self._engines:
            source = open_source((x,) if y is None else (x, y), DataOptions())
            self._engines[key] = engine = engine_for(self._opened, source, self._settings)
            for text in caveats.warnings(engine) + unused(self._options, engine.objective):
                warnings.warn(with_keywords(text), stacklevel=6)
        return self._engines[key]

    def _chosen(self, engine: Engine) -> tuple[str, ...]:
        self._weights = self._weights or choose_weights(engine.names, *self._choice)
        self.missing |= self._weights[1]
        return self._weights[0]

    def _for_weights(self, engine: Engine, feed: Feed, form: Form) -> Results:
        program = self._program(engine, Request(self._chosen(engine), frozenset([form])), feed)
        # Small results are made in parts, so that a large batch needs no more memory.
        results = in_parts(program, feed, None if form == "full" else program.batch_size)
        self.missing |= no_gradient(program)
        self.methods = program.methods
        self.slow = program.slow
        return results

    def _at_sites(self, engine: Engine, feed: Feed, request: Request) -> Tensors:
        if not tf.executing_eagerly() and (varying := varying_sites(engine.program(request, feed))):
            raise GradscopeError(
                "inside a tf.function, a Scope needs every size but the number of rows to be "
                f"known, and the shape at '{varying[0].name}' depends on a row's values."
                "\nCall the Scope outside the function."
            )
        program = self._program(engine, sized(engine, request, feed), feed)
        found = {place.label: g for place, g in in_parts(program, feed).sites.items()}
        self.missing = {place.label: why for place, why in missing_sites(program).items()}
        self.methods = dict.fromkeys(found, "loop" if program.why_loop else "batch")
        self.slow = dict.fromkeys(found, program.why_loop) if program.why_loop else {}
        return found

    def _program(self, engine: Engine, request: Request, feed: Feed) -> Program:
        program = engine.program(request, feed)
        if program not in self._used:
            refuse_rows(engine, program.plan, feed)
            self._used.add(program)
            program.expect(len(feed) if tf.executing_eagerly() else math.inf)
            return program
        program.expect(math.inf)  # what is called twice will be called often
        if tf.executing_eagerly() and len(feed) >= _LEAST_COMPILED_ROWS:
            with suppress(OutOfMemory):  # the plain graph can be run in parts
                program.compile(feed, None if "full" in request.forms else program.batch_size)
        return program
