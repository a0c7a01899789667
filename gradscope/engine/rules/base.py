"""What a rule is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradscope.engine.factors import Factors
from gradscope.engine.forward import Call

Shares = Iterator[tuple[Any, Factors]]  # (weight, its per-example gradient) for one call


def _pre_activation(call: Call) -> Any:
    return call.outputs[0] if call.pre_activation is None else call.pre_activation


@dataclass(frozen=True)
class Rule:
    """Per-example weight gradients of one layer call, from its input and one gradient."""

    # Given the call, its input and the gradient at `site`, both in the weights' precision.
    shares: Callable[[Call, Any, Any], Shares]
    site: Callable[[Call], Any] = _pre_activation
    # Runs the layer in place of its own `call`, where that hides the site.
    forward: Callable[[Call], Any] | None = None
    applies: Callable[[Any], bool] = lambda layer: True
