"""Running a model's own `train_step` to see what it differentiates, with nothing updated."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import keras
import tensorflow as tf

from gradscope.base.errors import GradscopeError, listing
from gradscope.models import dialect
from gradscope.models.naming import Names
from gradscope.models.optimizers import optimizer_classes
from gradscope.models.shadow import Shadows, as_in_fit

_APPLYING = ("apply", "apply_gradients")
_SCALING = ("scale_loss", "get_scaled_loss", "get_unscaled_gradients")


@dataclass(frozen=True)
class GradientTask:
    """A loss, and the weights that are differentiated for it."""

    loss: tf.Tensor
    weights: tuple[str, ...]
    tape: tf.GradientTape | None = None  # which alone knows what was computed outside it


@dataclass
class Taped:
    """What a step did with its gradients."""

    names: Names
    tasks: list[GradientTask] = field(default_factory=list)
    again: set[str] = field(default_factory=set)  # weights that it differentiates more than once
    changed: set[str] = field(default_factory=set)  # and whose gradient it changes before use
    _found: dict[str, object] = field(default_factory=dict)

    def differentiated(
        self, tape: tf.GradientTape, loss: tf.Tensor, given: Mapping[str, object]
    ) -> None:
        self.again |= given.keys() & self._found.keys()
        if new := {name: g for name, g in given.items() if name not in self._found}:
            self.tasks.append(GradientTask(loss, tuple(new), tape))
            self._found |= new

    def applied(self, gradients: Mapping[str, object]) -> None:
        self.changed |= {n for n, g in gradients.items() if g is not self._found.get(n, g)}

    def by_name(self, gradients: object, variables: object) -> dict[str, object]:
        weights = self.names.weights.values()
        known = {id(held): w.name for w in weights for held in (w.source, w.variable)}
        pairs = zip(tf.nest.flatten(gradients), tf.nest.flatten(variables), strict=False)
        return {known[id(variable)]: g for g, variable in pairs if id(variable) in known}

    def warnings(self) -> Iterator[str]:
        if self.again:
            yield (
                f"The train_step differentiates {listing(sorted(self.again), 3)} more than once. "
                "These are the gradients of the first time."
            )
        if changed := self.changed - self.again:
            yield (
                f"The train_step changes the gradient of {listing(sorted(changed), 3)} before its "
                "optimiser gets it. These are the gradients before that change."
            )


def run_step(model: keras.Model, names: Names, data: object) -> Taped:
    taped, graph = Taped(names), tf.compat.v1.get_default_graph()
    start, gradient = tf.GradientTape.__init__, tf.GradientTape.gradient

    def persistent(
        tape: tf.GradientTape, persistent: bool = True, *args: bool, **more: bool
    ) -> None:
        start(tape, True, *args, **more)

    def recorded(
        tape: tf.GradientTape, target: object, sources: object, *args: object, **more: object
    ) -> object:
        found = gradient(tape, target, sources, *args, **more)
        if given := taped.by_name(found, sources):
            weighted = (args[0] if args else more.get("output_gradients")) is not None
            if weighted or tf.compat.v1.get_default_graph() is not graph:
                how = (
                    "with output_gradients" if weighted else "in a branch, a loop or a tf.function"
                )
                raise GradscopeError(
                    f"the train_step takes a gradient {how}, which is not followed."
                )
            with tape._ensure_recording():
                loss = tf.add_n([tf.reduce_sum(part) for part in tf.nest.flatten(target)])
            taped.differentiated(tape, loss, given)
        return found

    with Shadows() as during:
        during.set_on_class(tf.GradientTape, __init__=persistent, gradient=recorded)
        _without_updates(during, model, names, taped)
        as_in_fit(model, model.train_step)(data)
    if not taped.tasks:
        raise GradscopeError(
            "the train_step takes no gradient at the model's weights from a tf.GradientTape."
        )
    return taped


def build_by_step(model: keras.Model, x: object) -> None:
    """Create the weights of a model that has no `call`."""
    with Shadows() as shadows:
        _without_updates(shadows, model, Names(model), None)
        model.train_step(x)


def _without_updates(
    shadows: Shadows, model: keras.Model, names: Names, taped: Taped | None
) -> None:
    library = dialect.keras_of(model)

    def apply(optimizer: object, *args: object, **kwargs: object) -> None:
        given, *rest = [*args, *kwargs.values()]
        if not (rest and isinstance(rest[0], list | tuple)):
            pairs = [pair for pair in given if isinstance(pair, list | tuple)]  # type: ignore[attr-defined]
            given, rest = [g for g, _ in pairs], [[variable for _, variable in pairs]]
        if taped:
            taped.applied(taped.by_name(given, rest[0]))

    # On the classes, because a step may use optimisers that the model does not hold.
    for kind in optimizer_classes(library):
        changes = dict.fromkeys(_APPLYING, apply) | dict.fromkeys(_SCALING, lambda _, x: x)
        shadows.set_on_class(kind, **{n: f for n, f in changes.items() if n in vars(kind)})
    if getattr(model, "optimizer", None) is None:
        kind = library.optimizers.SGD
        shadows.set(model, optimizer=kind.__new__(kind))  # its __init__ would create variables

    # The step's own metrics run if they are built, since its loss may come from one.
    held = [item for layer in names.everything for item in vars(layer).items()]
    own = {id(value) for name, value in held if not name.startswith("_")}
    for metric in [*(value for _, value in held), *model.metrics]:
        is_metric = isinstance(metric, library.metrics.Metric)
        if is_metric and not (id(metric) in own and metric.variables):
            shadows.set(metric, update_state=_nothing, result=dict)
    if dialect.is_keras2(model) and model.compiled_metrics is not None:
        shadows.set(model.compiled_metrics, update_state=_nothing)
    shadows.set(model, compute_metrics=_nothing, get_metrics_result=dict)


def _nothing(*args: object, **kwargs: object) -> dict[str, tf.Tensor]:
    return {}
