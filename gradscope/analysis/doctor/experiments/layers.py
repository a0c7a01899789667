"""Changes inside the model: its penalties, its hidden activations and its initial weights."""

import math
from collections.abc import Callable, Collection, Iterator

import keras
import numpy as np
import tensorflow as tf

from gradscope.analysis.doctor.experiments.draft import Change, Draft, Ground, line, open_layers
from gradscope.analysis.doctor.experiments.heads import (
    ACTIVATIONS,
    WEIGHING,
    activation_of,
    can_activate,
    set_activation,
)
from gradscope.base.errors import listing
from gradscope.engine import graphs
from gradscope.engine.engine import Engine
from gradscope.models import dialect
from gradscope.models.dialect import is_a
from gradscope.models.naming import Names, Weight

_REGULARIZERS = ("kernel", "bias", "activity", "recurrent", "embeddings")
_HEAVY_DROPOUT, _LIGHT_DROPOUT = 0.6, 0.2
_SLOW = ("sigmoid", "hard_sigmoid", "softmax")
_PASSING = ("Dropout", "Flatten", "Reshape", "BatchNormalization", "MaxPooling2D", "MaxPooling1D")
_NARROW = 16  # units, of which ReLU would leave too few alive
_FAR_GAIN, _ODD_GAIN, _LARGE_BIAS = 2.5, 30, 3
_HEAVY_TAILS = 3.5  # a kurtosis above any initialiser's, as training leaves
_DEFAULTS = {"kernel": "glorot_uniform", "recurrent_kernel": "orthogonal", "bias": "zeros"}
_MOMENTUM, _PASSES = 0.9, 100
_MOST_LINES = 4


def penalty_change(engine: Engine, penalty: float, loss: float) -> Change | None:
    """`penalty` and `loss` are the two parts of what `fit` descends."""
    found = {
        name: keys
        for name, layer in open_layers(engine).items()
        if (keys := [k for k in _REGULARIZERS if getattr(layer, f"{k}_regularizer", None)])
    }
    if not found:
        return None

    def edit(draft: Draft) -> None:
        for name, keys in found.items():
            layer = draft.names.layers[name]
            for owner in [layer, *dialect.children(layer)]:
                for key in (f"{key}_regularizer" for key in keys):
                    if key in vars(owner) or f"_{key}" in vars(owner):
                        setattr(owner, key, None)
                if dialect.is_keras2(owner):
                    owner._callable_losses.clear()
            for weight in () if dialect.is_keras2(layer) else layer.weights:
                weight.regularizer = None

    layers = engine.names.layers
    lines = [line(layers[n], **{f"{k}_regularizer": None for k in found[n]}) for n in found]
    return Change(
        "regularization",
        list(found),
        f"The regularisers add {penalty:.3g} to a loss of {loss:.3g}.",
        "remove the regularisers",
        _some(lines),
        edit,
        Ground.ODD if penalty > abs(loss) else Ground.PLAIN,
    )


def dropout_change(engine: Engine) -> Change | None:
    layers = open_layers(engine).items()
    heavy = {name: x for name, x in layers if is_a(x, "Dropout") and x.rate > _HEAVY_DROPOUT}

    def edit(draft: Draft) -> None:
        for name in heavy:
            draft.names.layers[name].rate = _LIGHT_DROPOUT

    if not heavy:
        return None
    return Change(
        "regularization",
        list(heavy),
        f"Dropout drops up to {max(x.rate for x in heavy.values()):.0%} of the values.",
        f"drop {_LIGHT_DROPOUT:.0%}",
        _some([line(layer, _LIGHT_DROPOUT) for layer in heavy.values()]),
        edit,
        Ground.PLAIN,
    )


def activation_changes(engine: Engine, ill: Collection[str]) -> Iterator[Change]:
    """`ill` holds the codes of the warnings and errors so far."""
    run, hidden = engine.structure.run, {}
    weighing = [call.input for name in run.calls for call in run.calls[name] if _weighs(call.layer)]
    inner = graphs.upstream(filter(dialect.is_float, weighing))
    for name, layer in open_layers(engine).items():
        outputs = run.calls[name][0].outputs if run.calls.get(name) else []
        is_hidden = outputs and dialect.is_float(outputs[0]) and outputs[0].op in inner
        if is_hidden and is_a(layer, *WEIGHING, *ACTIVATIONS) and can_activate(engine, layer):
            hidden[name] = activation_of(layer), outputs[0]

    def change(names: list[str], seen: str, ground: Ground, function: str = "") -> Iterator[Change]:
        new = {
            n: function or ("tanh" if hidden[n][1].shape[-1] < _NARROW else "relu") for n in names
        }
        steps = [set_activation(n, engine.names.layers[n], new[n]) for n in names]

        def edit(draft: Draft) -> None:
            for _, _, step in steps:
                step(draft)

        if names:
            words = f"use {' and '.join(sorted(set(new.values())))} there"
            lines = _some([text for _, text, _ in steps])
            yield Change(
                "activation", names, seen.format(listing(names, 3)), words, lines, edit, ground
            )

    missing = [
        name
        for name, (function, output) in hidden.items()
        if function == "linear" and _weighs(engine.names.layers[name])
        if (output.shape[-1] or 0) > 1 and _stays_linear(engine, output)
    ]
    seen = "No activation follows {}, and linear layers in a row can do only what one can."
    yield from change(missing, seen, Ground.MILD)
    slow = [n for n, (function, t) in hidden.items() if function in _SLOW and not _is_gate(t)]
    odd = "vanishing" in ill or any(hidden[name][0] == "softmax" for name in slow)
    seen = "The hidden sigmoid or softmax of {} passes at most a quarter of the gradient back."
    yield from change(slow, seen, Ground.ODD if odd else Ground.MILD)
    relus = [name for name, (function, _) in hidden.items() if function == "relu"]
    if "dead-units" in ill or any(hidden[name][1].shape[-1] <= 4 for name in relus):
        seen = "A ReLU unit of {} that is never active gets no gradient, and stays so."
        yield from change(relus, seen, Ground.PLAIN, "leaky_relu")


def _weighs(layer: keras.Layer) -> bool:
    return is_a(layer, *WEIGHING, "RNN", "EinsumDense")


def _is_gate(output: tf.Tensor) -> bool:
    """One that weighs other values, as in attention."""
    users = (op for copy in graphs.copies(output) for op in copy.consumers())
    return any(op.type in ("Mul", "BatchMatMulV2", "Einsum") for op in users)


def _stays_linear(engine: Engine, output: tf.Tensor) -> bool:
    calls = [call for calls in engine.structure.run.calls.values() for call in calls]
    readers = [call for call in calls if (call.args or call.kwargs) and call.input is output]
    readers = [call for call in readers if call.outputs[0] is not output]  # Dropout in inference
    return bool(readers) and all(
        is_a(call.layer, *WEIGHING)
        or (is_a(call.layer, *_PASSING) and _stays_linear(engine, call.outputs[0]))
        for call in readers
    )


def start_change(engine: Engine, again: bool) -> Change | None:
    """Keras's default initialisers, where the weights (or `again`, new ones) are far from those."""
    found: dict[str, dict[str, str]] = {}
    seen, gain, odd = [], 1.0, False
    for weight, kind, owner in _initialised(engine.names):
        if kind not in _DEFAULTS or (kind == "bias" and is_a(owner, "RNN")):
            continue
        values = np.asarray(_drawn(weight, kind, owner) if again else weight.variable, float)
        usual = _size(dialect.keras_of(owner).initializers.get(_DEFAULTS[kind])(weight.shape))
        if kind == "bias" and np.abs(values).max() > _LARGE_BIAS:
            odd, fact = True, f"reaches {values.flat[np.abs(values).argmax()]:.3g}"
        elif kind == "bias":
            continue
        elif _alike(values.reshape(-1, weight.shape[-1])):
            odd, fact = True, "is symmetric, with all units alike"
        elif not 1 / _FAR_GAIN < (ratio := _size(values) / usual) < _FAR_GAIN and _is_raw(values):
            gain, size = gain * ratio, "large" if ratio > 1 else "small"
            fact = f"is too {size}, at {ratio:.2g} times the default's size"
        else:
            continue
        seen.append(f"{weight.name} {fact}")
        found.setdefault(weight.layer, {})[kind] = weight.name

    def edit(draft: Draft) -> None:
        for name, kinds in found.items():
            layer = draft.names.layers[name]
            for kind, weight in kinds.items():
                start = draft.library.initializers.get(_DEFAULTS[kind])
                setattr(getattr(layer, "cell", layer), _setting(kind), start)
                _assign(draft.names.weights[weight], start(draft.names.weights[weight].shape))

    if not found:
        return None
    layers = engine.names.layers
    lines = [line(layers[n], **{_setting(k): _DEFAULTS[k] for k in found[n]}) for n in found]
    return Change(
        "initialization",
        list(found),
        f"Of the initial weights, {listing(seen, 3)}.",
        "start from Keras's default initialisers",
        _some(lines),
        edit,
        Ground.ODD if odd or not 1 / _ODD_GAIN < gain < _ODD_GAIN else Ground.MILD,
    )


def restart(broken: bool) -> Change:
    return Change(
        "non-finite" if broken else "initialization",
        ["the weights"],
        "Training has left the weights where they do no better than a guess.",
        "start again from newly initialised weights",
        "model = keras.models.clone_model(model)  # with new weights; compile it again",
        lambda draft: redraw(draft.names),
    )


def new_statistics(layers: list[str], inputs: Callable[[int], object]) -> Change:
    """`inputs` gives the x of a numbered batch."""

    def edit(draft: Draft) -> None:
        for name in layers:
            draft.names.layers[name].momentum = _MOMENTUM
        run = tf.function(lambda x: draft.model(x, training=True), autograph=False)
        for number in range(_PASSES):
            run(inputs(number))

    lines = (
        f"keras.layers.BatchNormalization(momentum={_MOMENTUM})\n"
        f"for _ in range({_PASSES}):\n"
        "    model(x[np.random.choice(len(x), 32)], training=True)"
    )
    words = "let the statistics follow faster, and estimate them again"
    return Change("stale-statistics", layers, "", words, lines, edit)


def redraw(names: Names, anew: bool = True) -> None:
    """By the layers' own initialisers, where those are known. Frozen layers stay."""
    for weight, kind, owner in _initialised(names):
        _assign(weight, _drawn(weight, kind, owner, anew))


def _initialised(names: Names) -> Iterator[tuple[Weight, str, keras.Layer]]:
    for weight in names.weights.values():
        kind, owner = weight.name.rpartition(".")[2], names.layers.get(weight.layer)
        trains = weight.trainable or (weight.is_state and owner and owner.trainable)
        if trains and getattr(owner, _setting(kind), None):
            yield weight, kind, owner


def _setting(kind: str) -> str:
    return f"{kind.replace('recurrent_kernel', 'recurrent')}_initializer"


def _drawn(weight: Weight, kind: str, owner: keras.Layer, anew: bool = True) -> tf.Tensor:
    """Keras's initialisers repeat their first draw, so other values take a new one."""
    start = getattr(owner, _setting(kind))
    if anew and hasattr(start, "get_config"):
        start = type(start).from_config(start.get_config())
    return start(weight.shape)


def _assign(weight: Weight, values: tf.Tensor) -> None:
    weight.variable.assign(tf.cast(values, weight.variable.dtype))


def _size(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values)))


def _alike(kernel: np.ndarray) -> bool:
    return kernel.shape[1] > 1 and bool(np.ptp(kernel, axis=1).max() <= 1e-4 * np.abs(kernel).max())


def _is_raw(kernel: np.ndarray) -> bool:
    """Whether it looks as an initialiser leaves it. Few values can look like anything."""
    limit = _HEAVY_TAILS + 15 / math.sqrt(kernel.size)
    return bool(np.mean(kernel**4) <= limit * np.mean(kernel**2) ** 2)


def _some(lines: list[str]) -> str:
    if len(lines) > _MOST_LINES:
        lines = [
            *lines[: _MOST_LINES - 1],
            f"# and so for {len(lines) - _MOST_LINES + 1} more layers",
        ]
    return "\n".join(lines)
