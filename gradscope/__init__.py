"""Gradients of Keras models: aggregate, per-example, intermediate and input."""

import importlib
from typing import TYPE_CHECKING

from gradscope.base.errors import GradscopeError
from gradscope.version import __version__

if TYPE_CHECKING:
    from gradscope.analysis.aggregate import aggregate
    from gradscope.analysis.attribution.inputs import input_gradients
    from gradscope.analysis.compare import compare
    from gradscope.analysis.curvature import curvature
    from gradscope.analysis.doctor import doctor
    from gradscope.analysis.influence.influence import influence
    from gradscope.analysis.influence.rank import rank
    from gradscope.analysis.intermediate import intermediate
    from gradscope.analysis.per_example import per_example
    from gradscope.analysis.shapes import shapes
    from gradscope.analysis.training.callback import GradientLogger
    from gradscope.analysis.training.track import track
    from gradscope.run.scope import Scope
    from gradscope.store import Result, open
    from gradscope.views.report import report

# Loaded on first use, because importing TensorFlow takes seconds.
_HOMES = {
    "track": "analysis.training.track",
    "GradientLogger": "analysis.training.callback",
    "compare": "analysis.compare",
    "curvature": "analysis.curvature",
    "doctor": "analysis.doctor",
    "rank": "analysis.influence.rank",
    "influence": "analysis.influence.influence",
    "report": "views.report",
    "Result": "store",
    "Scope": "run.scope",
    "aggregate": "analysis.aggregate",
    "input_gradients": "analysis.attribution.inputs",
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
