"""The last layer and the loss that an output's labels call for."""

from collections.abc import Callable

import keras
import numpy as np

from gradscope.analysis.doctor.anatomy import last_op
from gradscope.analysis.doctor.experiments.draft import (
    Change,
    Draft,
    Ground,
    line,
    open_layers,
)
from gradscope.analysis.doctor.losses import place_of
from gradscope.analysis.doctor.tasks import HINGES, POSITIVE, Task
from gradscope.base.text import counted
from gradscope.engine.engine import Engine
from gradscope.models.dialect import is_a

WEIGHING = ("Dense", "Conv1D", "Conv2D", "Conv3D", "Conv1DTranspose", "Conv2DTranspose")
ACTIVATIONS = ("Activation", "Softmax", "ReLU", "LeakyReLU", "ELU")
Step = tuple[str, str, Callable[[Draft], None]]  # its words, its line and its edit


def head_change(
    engine: Engine, position: int, task: Task, y: np.ndarray, faulty: bool
) -> Change | None:
    """None if they are as they should be, or if the model's own code would have to change."""
    spec, own = engine.signature.outputs[position], engine.objective.losses[position]
    assert own
    if not (faulty or task.measured or (task.kind == "numbers" and spec.activation)):
        return None
    activation, loss = _suited(task, spec.loss, own.name, y)
    if loss is None and spec.from_logits:
        activation = "linear"
    steps = _layers(engine, position, task.units, activation)
    if steps is None:  # out of reach, so only what lies outside the model can change
        steps = _outside(engine, position, task, activation, y)
    if steps is None:
        return None
    if loss:
        steps.append(_loss(position, loss))
    if task.renumber:
        steps.append(_renumbered(position, task))
    if not steps:
        return None
    if task.sparse and (y.min(), y.max()) == (1, spec.classes):
        steps.append(
            ("", "# Or keep the model, and number the classes from 0: y - 1", lambda _: None)
        )

    def edit(draft: Draft) -> None:
        for _, _, step in steps:
            step(draft)

    wanted = {"classes": "one class of several", "numbers": "amounts"}.get(task.kind, "yes or no")
    return Change(
        "loss-mismatch",
        [place_of(engine, position)],
        f"The labels are {wanted}, and the model ends in {_ending(engine, position)} under "
        f"{own.name}.",
        ", and ".join(words for words, _, _ in steps if words),
        "\n".join(text for _, text, _ in steps if text),
        edit,
        Ground.ODD if faulty else Ground.PLAIN,
    )


def _suited(task: Task, kind: str | None, name: str, y: np.ndarray) -> tuple[str, str | None]:
    """The activation, and the loss unless the model's own will do."""
    if not task.measured:
        amounts = "softplus" if name in POSITIVE else "linear"
        return {"bits": "sigmoid", "classes": "softmax", "signs": "tanh"}.get(
            task.kind, amounts
        ), None
    if task.kind == "signs":
        return "tanh", None if kind == "elementwise" else "mean_squared_error"
    if name in HINGES and task.kind != "numbers":
        return "linear", None
    if task.kind == "classes":
        wanted = "sparse" if task.sparse else "categorical"
        loss = f"{'sparse_' if task.sparse else ''}categorical_crossentropy"
        return "softmax", None if kind == wanted else loss
    if task.kind == "bits" or (kind == "binary" and np.nanmin(y) >= 0 and np.nanmax(y) <= 1):
        return "sigmoid", None if kind == "binary" else "binary_crossentropy"
    return "linear", None if kind == "elementwise" and name not in HINGES else "mean_squared_error"


def _chain(engine: Engine, position: int) -> list[str]:
    """From the output back through layers that only activate, to the first that does more."""
    run, found = engine.structure.run, []
    tensor = run.outputs[position]
    while (name := run.layer_of(last_op(tensor))) and name not in found:
        found.append(name)
        if not is_a(engine.names.layers[name], *ACTIVATIONS):
            break
        tensor = run.calls[name][-1].input
    return found


def _ending(engine: Engine, position: int) -> str:
    layers = [engine.names.layers[name] for name in _chain(engine, position)]
    functions = [name for name in map(activation_of, layers) if name != "linear"]
    return f"a {functions[0]}" if functions else "no activation"


def activation_of(layer: keras.Layer) -> str:
    if hasattr(layer, "activation"):
        return str(getattr(layer.activation, "__name__", "function"))
    return type(layer).__name__.lower() if is_a(layer, *ACTIVATIONS) else "linear"


def set_activation(name: str, layer: keras.Layer, function: str) -> Step:
    def edit(draft: Draft) -> None:
        own = draft.names.layers[name]
        if hasattr(own, "activation"):
            own.activation = draft.library.activations.get(function)
        else:
            draft.swaps[id(own)] = draft.library.layers.Activation(function, name=own.name)

    if not is_a(layer, *ACTIVATIONS):
        units = [layer.units] if is_a(layer, "Dense") else []
        text = line(layer, *units, activation=None if function == "linear" else function)
    elif function == "linear":
        text = f"# Remove the layer {layer.name!r}."
    else:
        text = f"keras.layers.Activation({function!r}, name={layer.name!r})"
    return "", text, edit


def can_activate(engine: Engine, layer: keras.Layer) -> bool:
    """A layer is replaced only in the outermost model."""
    return hasattr(layer, "activation") or any(layer is x for x in engine.network.model.layers)


def _layers(engine: Engine, position: int, units: int, activation: str) -> list[Step] | None:
    chain, layers = _chain(engine, position), open_layers(engine)
    if not chain or any(name not in layers for name in chain):
        return None
    last, resized = layers[chain[-1]], engine.signature.outputs[position].shape[-1] != units
    named = "no activation" if activation == "linear" else f"a {activation}"
    size = f"{counted(units, 'unit')} and " if resized else ""
    words = f"give the last layer {size}{named}"
    if is_a(last, "RNN") and len(chain) == 1:
        return [_appended(position, units, activation)]
    if not is_a(last, *WEIGHING):
        chain.pop()
    if not chain or not all(can_activate(engine, layers[name]) for name in chain):
        return None
    wanted = dict.fromkeys(chain, "linear") | {chain[0]: activation}
    steps = [
        set_activation(name, layers[name], wanted[name])
        for name in reversed(chain)
        if activation_of(layers[name]) != wanted[name] and not (resized and name == chain[-1])
    ]
    if resized:
        if not (is_a(last, *WEIGHING) and any(last is x for x in engine.network.model.layers)):
            return None
        steps.insert(0, _resized(chain[-1], last, units, wanted[chain[-1]]))
    return [(words, *steps[0][1:]), *steps[1:]] if steps else []


def _resized(name: str, layer: keras.Layer, units: int, activation: str) -> Step:
    settings = {"units" if is_a(layer, "Dense") else "filters": units, "activation": activation}

    def edit(draft: Draft) -> None:
        own = draft.names.layers[name]
        draft.swaps[id(own)] = type(own).from_config(own.get_config() | settings)

    if is_a(layer, "Dense"):
        return "", line(layer, units, activation=activation), edit
    return "", line(layer, **settings), edit


def _appended(position: int, units: int, activation: str) -> Step:
    def edit(draft: Draft) -> None:
        layer = draft.library.layers.Dense(units, activation, name=draft.free_name("head"))
        draft.after.setdefault(position, []).append(layer)

    text = f"keras.layers.Dense({units}, activation={activation!r})  # after the last layer"
    return "add a Dense layer after the recurrent one", text, edit


def _outside(
    engine: Engine, position: int, task: Task, activation: str, y: np.ndarray
) -> list[Step] | None:
    """Add the activation that is missing, or stretch a bounded one over the labels."""
    spec = engine.signature.outputs[position]
    function = last_op(engine.structure.run.outputs[position]).type.lower()
    low, high = {"sigmoid": (0, 1), "tanh": (-1, 1)}.get(function, (0, 0))
    is_linear = function in ("biasadd", "addv2", "matmul")
    if spec.shape[-1] != task.units:
        return None
    if function == activation or (is_linear and activation == "linear"):
        return []
    settings: dict[str, object]
    if is_linear:
        kind, words, settings = "Activation", f"add a {activation}", {"activation": activation}
    elif activation == "linear" and high and task.kind == "numbers":
        scale = float(f"{1.2 * (np.nanmax(y) - np.nanmin(y)) / (high - low):.3g}")
        offset = float(f"{(np.nanmax(y) + np.nanmin(y) - scale * (high + low)) / 2:.6g}")
        kind, words = "Rescaling", "stretch the output over the labels"
        settings = {"scale": scale, "offset": offset}
    else:
        return None

    def edit(draft: Draft) -> None:
        layer = getattr(draft.library.layers, kind)(**settings, name=draft.free_name("ending"))
        draft.after.setdefault(position, []).append(layer)

    given = ", ".join(map(repr, settings.values()))
    return [(words, f"keras.layers.{kind}({given})  # after the model", edit)]


def _loss(position: int, loss: str) -> Step:
    def edit(draft: Draft) -> None:
        draft.losses[position], draft.logits[position] = loss, False

    return f"use {loss}", "", edit


def _renumbered(position: int, task: Task) -> Step:
    def edit(draft: Draft) -> None:
        draft.relabel[position] = task.numbered

    text = "y = np.unique(y, return_inverse=True)[1].reshape(y.shape)"
    return f"number the classes from 0 to {len(task.renumber) - 1}", text, edit
