"""Choosing weights and layers by pattern."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from gradscope.base.errors import GradscopeError, listing, nearest
from gradscope.base.messages import Message
from gradscope.base.options import Patterns
from gradscope.models.naming import Names, Weight

FROZEN = Message("frozen (trainable=False); use {--include-frozen} for its gradient")


def choose_weights(
    names: Names, patterns: Patterns, include_frozen: bool
) -> tuple[tuple[str, ...], dict[str, str]]:
    """The weights to differentiate, and the reason for each other one that matches."""
    chosen, left_out = [], {}
    for weight in _matching_weights(names, patterns, include_frozen):
        if not weight.variable.dtype.is_floating:
            left_out[weight.name] = f"it holds {weight.variable.dtype.name} values"
        elif weight.trainable or (include_frozen and not weight.is_state):
            chosen.append(weight.name)
        else:
            left_out[weight.name] = "a statistic, never trained" if weight.is_state else FROZEN
    if not (chosen or left_out):
        raise GradscopeError(
            "the model has no weights.\nFor its input's gradient, use: gradscope input"
        )
    if not chosen:
        fix = Message("Add {--include-frozen} for frozen ones.")
        raise GradscopeError("none of the chosen weights is trainable.\n" + fix)
    return tuple(chosen), left_out


def _matching_weights(names: Names, patterns: Patterns, include_frozen: bool) -> list[Weight]:
    """The weights that match, in model order. Frozen ones are kept, for the caller to list."""
    everything = list(names.weights.values())
    chosen: set[str] = set()
    for pattern in _as_list(patterns):
        found = _matches(pattern, names.weights)
        layers = _matches(pattern, names.layers)
        if pattern == "last" and not found and not layers:
            usable = [w for w in everything if w.trainable or include_frozen] or everything
            last = _last_layer(names, usable)
            found = [w.name for w in everything if w.layer == last]
        inside = {id(weight) for layer in layers for weight in names.layers[layer].weights}
        found += [w.name for w in everything if id(w.source) in inside]
        if layers and not found:
            raise GradscopeError(
                f"{listing(layers)} has no weights.\n"
                "For the gradient at a layer's output, use `gradscope intermediate --layer NAME`."
            )
        if not found:
            raise _no_match("weight or layer", pattern, [*names.weights, *names.layers])
        chosen.update(found)
    return [w for w in everything if w.name in chosen or not chosen]


def choose_layers(names: Names, patterns: Patterns) -> list[str]:
    """Recurrent cells are chosen only by a pattern that ends in `.cell`."""
    if names.sealed:
        raise GradscopeError(f"{names.sealed}.\nFor those, give the file that model.save() writes.")
    chosen: set[str] = set()
    for pattern in _as_list(patterns):
        found = _matches(pattern, names.layers)
        if pattern == "last" and not found:
            found = [name for name in [_last_layer(names, names.weights.values())] if name]
        if pattern.endswith((".cell", "/cell")) and not found:  # a Bidirectional has two
            both = f"{pattern[: -len('.cell')]}.*ward_layer.cell"
            found = _matches(pattern, names.cells) or _matches(both, names.cells)
        if not found:
            raise _no_match("layer", pattern, [*names.layers, *names.cells])
        chosen.update(found)
    return [name for name in [*names.layers, *names.cells] if name in chosen] or list(names.layers)


def _last_layer(names: Names, weights: Iterable[Weight]) -> str:
    owners = {weight.layer for weight in weights}
    return next((name for name in reversed([*names.layers, *names.called]) if name in owners), "")


def _as_list(patterns: Patterns) -> list[str]:
    if patterns is None:
        return []
    listed = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
    if not all(isinstance(pattern, str) for pattern in listed):
        raise GradscopeError(
            "choose weights and layers by name, such as 'dense1', 'dense1.kernel' or 'conv*'."
        )
    return listed  # type: ignore[return-value]


def _matches(pattern: str, names: Iterable[str]) -> list[str]:
    """An exact name wins over a glob, because a name may hold '[' or '*'."""
    dotted = {name: name.replace("/", ".") for name in names}
    if pattern in dotted:
        return [pattern]
    wanted = pattern.replace("/", ".")
    exact = [name for name, text in dotted.items() if text == wanted]
    return exact or [name for name, text in dotted.items() if fnmatchcase(text, wanted)]


def _no_match(kind: str, pattern: str, names: Iterable[str]) -> GradscopeError:
    names = list(names)
    nested = [name for name in names if name.endswith(f".{pattern}")]
    return GradscopeError(
        f"no {kind} matches '{pattern}'.\n"
        f"Nearest names: {listing(nested) or nearest(pattern, names) or 'the model has none'}."
    )
