"""A copy of the model with some changes. A trial trains it, and `--fix` saves it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import keras
import numpy as np

from gradscope.analysis.training.stepping import as_outputs
from gradscope.engine.engine import Engine
from gradscope.models import dialect, ports
from gradscope.models.loading import copy_model
from gradscope.models.loading.compiling import build_optimizer
from gradscope.models.losses import OutputLoss, overrides
from gradscope.models.naming import Names
from gradscope.models.optimizers import unscaled


class Ground(IntEnum):
    """How much a change means, if it helps."""

    ODD = 0  # it removes something that is unusual on its face
    PLAIN = 1
    MILD = 2  # it speeds up many a healthy model too, and helps them to learn rows by heart


@dataclass(frozen=True, eq=False)
class Change:
    code: str  # of its finding
    names: Sequence[str]
    seen: str  # what is so in the user's model
    words: str
    lines: str
    edit: Callable[["Draft"], None]
    ground: Ground = Ground.ODD
    calms: bool = False  # it is a lower rate


class Draft:
    """Changes edit the copy's layers in place, or fill in the attributes that `_build` reads."""

    def __init__(self, engine: Engine, changes: Iterable[Change] = ()) -> None:
        self._engine, self.model = engine, copy_model(engine.network.model)
        self.library, self.names = dialect.keras_of(self.model), Names(self.model)
        losses = engine.objective.losses
        self.losses = [loss and _as_given(loss) for loss in losses]
        self.loss_weights = [1.0 if not x or x.weight is None else x.weight for x in losses]
        self.logits = [bool(spec.from_logits) for spec in engine.signature.outputs]
        self.swaps: dict[int, keras.Layer] = {}  # by the id of the layer that each replaces
        self.before: dict[int, keras.Layer] = {}  # by the position of an input
        self.after: dict[int, list[keras.Layer]] = {}  # by that of an output
        self.relabel: dict[int, Callable[[np.ndarray], np.ndarray]] = {}
        self.optimizer: keras.Optimizer = getattr(self.model, "optimizer", None)
        self._scales = self.optimizer is not unscaled(self.optimizer)
        self.optimizer = unscaled(self.optimizer) or self.library.optimizers.Adam()
        self.optimizer_code = "optimizer"
        self._as_it_was = self._compile_call()
        if changes := list(changes):  # as after a new compile
            self.optimizer = type(self.optimizer).from_config(self.optimizer.get_config())
        for change in changes:
            change.edit(self)
        self._build(bool(changes))

    def free_name(self, stem: str) -> str:
        """Keras would number a layer by a count that the user's own later layers share."""
        added = [*self.before.values(), *(x for layers in self.after.values() for x in layers)]
        taken = {layer.name for layer in (*self.model.layers, *added)}
        return next(n for n in (stem, *(f"{stem}_{k}" for k in range(2, 999))) if n not in taken)

    def compile(self, metrics: Sequence[str] = ()) -> None:
        model, optimizer = self.model, self.optimizer
        if is_closed(self._engine):  # its own compile may have set more than we know of
            model.optimizer = optimizer
            return
        pairs = zip(self.losses, self.loss_weights, strict=True)
        weighted = any(loss and weight != 1 for loss, weight in pairs)
        weights = as_outputs(self._engine, self.loss_weights) if weighted else None
        self.library.Model.compile(
            model,
            optimizer=optimizer,
            loss=as_outputs(self._engine, self.losses),
            loss_weights=[weights] if np.isscalar(weights) else weights,
            metrics=list(metrics) or None,
        )

    def compile_line(self) -> str:
        """Empty if no change needs one."""
        return "" if (call := self._compile_call()) == self._as_it_was else call

    def _compile_call(self) -> str:
        """`loss` and `optimizer` stand for what the user has now."""
        several = len(self.losses) > 1
        losses = [
            repr(loss) if isinstance(loss, str | None) else f"loss[{n}]" if several else "loss"
            for n, loss in enumerate(self.losses)
        ]
        given = {"optimizer": [self.optimizer_code], "loss": losses}
        if any(weight != 1 for weight in self.loss_weights):
            given["loss_weights"] = [f"{float(weight):g}" for weight in self.loss_weights]
        listed = (f"{k}=[{', '.join(v)}]" if v[1:] else f"{k}={v[0]}" for k, v in given.items())
        return f"model.compile({', '.join(listed)})"

    def _build(self, changed: bool) -> None:
        if self.swaps or self.before or self.after:
            # Or Keras would compile a clone from a config, and save an inner model's optimiser.
            flag = "_is_compiled" if dialect.is_keras2(self.model) else "compiled"
            vars(self.model).update({flag: False, "optimizer": None})
        if self.swaps:
            self.model = self.library.models.clone_model(
                self.model, clone_function=lambda layer: self.swaps.get(id(layer), layer)
            )
        if self.before or self.after:
            self.model = self._wrapped()
        if self._scales:
            self.optimizer = self.model.optimizer if not changed else self._scaling(self.optimizer)
        self.compile()
        if not is_closed(self._engine) and not dialect.batches_trained(self.optimizer):
            build_optimizer(self.model)  # or the step is traced twice, and a file lacks its state

    def _scaling(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        return self.library.mixed_precision.LossScaleOptimizer(optimizer)

    def _wrapped(self) -> keras.Model:
        """A Sequential stays one. Any other model goes whole into a new one."""
        engine, model, library = self._engine, self.model, self.library
        inputs = [
            library.Input(port.shape or x.shape[1:], dtype=port.dtype, name=port.name)
            for port, x in zip(engine.signature.inputs, engine.structure.run.feed.x, strict=True)
        ]
        if isinstance(model, library.Sequential):
            layers = [*inputs, *self.before.values(), *model.layers, *self.after.get(0, [])]
            return library.Sequential(layers, name=model.name)
        given = [self.before[n](x) if n in self.before else x for n, x in enumerate(inputs)]
        found = model(ports.pack_inputs(model, engine.network.example, given))
        outputs = dialect.tree_of(model).flatten(found)
        for position, spec in enumerate(engine.signature.outputs):
            # Labels that are given by name must still find their output.
            named = [library.layers.Activation("linear", name=spec.name)] if outputs[1:] else []
            for layer in [*self.after.get(position, []), *named]:
                outputs[position] = layer(outputs[position])
        packed = ports.pack_inputs(model, engine.network.example, inputs)
        return library.Model(packed, as_outputs(engine, outputs), name=f"{model.name}_repaired")


def is_closed(engine: Engine) -> bool:
    """Whether the model has its own step or loss, which a model around it would not run."""
    return any(overrides(engine.network.model, name) for name in ("train_step", "compute_loss"))


def open_layers(engine: Engine) -> dict[str, keras.Layer]:
    """Those whose settings a saved file keeps: a subclass makes its own layers anew."""
    waiting, found = [engine.network.model], set()
    for layer in waiting:
        found.add(id(layer))
        if dialect.is_graph_model(layer) or dialect.is_a(layer, "TimeDistributed"):
            waiting += dialect.children(layer)
    layers = engine.names.layers.items()
    return {name: x for name, x in layers if id(x) in found and dialect.plain_type(x)}


def line(layer: keras.Layer, *first: object, **settings: object) -> str:
    """The call that makes such a layer, with only what changes spelt out."""
    named = (f"{key}={value!r}" for key, value in {**settings, "name": layer.name}.items())
    given = [*map(repr, first), *named] if first else ["...", *named]
    remark = "  # other arguments stay" if first else ""
    return f"keras.layers.{type(layer).__name__}({', '.join(given)}){remark}"


def _as_given(loss: OutputLoss) -> object:
    """Without the wrapper that Keras puts round a function, so that it is saved as before."""
    function = loss.function
    if type(function).__name__ != "LossFunctionWrapper" or loss.argument("from_logits"):
        return function
    return function.fn if loss.kind == "other" else loss.name
