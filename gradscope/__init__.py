"""Gradients of Keras models: aggregate, per-example, intermediate and input."""

import importlib
from typing import TYPE_CHECKING

from gradscope.errors import GradscopeError
from gradscope.version import __version__

if TYPE_CHECKING:
    from gradscope.analysis.aggregate import aggregate
    from gradscope.analysis.compare import compare
    from gradscope.analysis.curvature import curvature
    from gradscope.analysis.doctor import doctor
    from gradscope.analysis.examples.influence import influence
    from gradscope.analysis.examples.rank import rank
    from gradscope.analysis.inputs import input_gradients
    from gradscope.analysis.intermediate import intermediate
    from gradscope.analysis.per_example import per_example
    from gradscope.analysis.shapes import shapes
    from gradscope.analysis.training.callback import GradientLogger
    from gradscope.analysis.training.track import track
    from gradscope.display.report import report
    from gradscope.scope import Scope
    from gradscope.store import Result, open

# Loaded on first use, because importing TensorFlow takes seconds.
_HOMES = {
    "track": "analysis.training.track",
    "GradientLogger": "analysis.training.callback",
    "compare": "analysis.compare",
    "curvature": "analysis.curvature",
    "doctor": "analysis.doctor",
    "rank": "analysis.examples.rank",
    "influence": "analysis.examples.influence",
    "report": "display.report",
    "Result": "store",
    "Scope": "scope",
    "aggregate": "analysis.aggregate",
    "input_gradients": "analysis.inputs",
    "intermediate": "analysis.intermediate",
    "open": "store",
    "per_example": "analysis.per_example",
    "shapes": "analysis.shapes",
}

__all__ = [
    "GradientLogger",
    "GradscopeError",
    "Result",
    "Scope",
    "__version__",
    "aggregate",
    "compare",
    "curvature",
    "doctor",
    "influence",
    "input_gradients",
    "intermediate",
    "open",
    "per_example",
    "rank",
    "report",
    "shapes",
    "track",
]


if not TYPE_CHECKING:  # or a type checker would take any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradscope' has no attribute {name!r}")
        return getattr(importlib.import_module(f"gradscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
