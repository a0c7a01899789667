"""Gradients of Keras models: aggregate, per-example, intermediate and input."""

import importlib
from typing import TYPE_CHECKING

from gradscope.api.aggregate import aggregate
from gradscope.api.compare import compare
from gradscope.api.curvature import curvature
from gradscope.api.doctor import doctor
from gradscope.api.influence import influence
from gradscope.api.inputs import input_gradients
from gradscope.api.intermediate import intermediate
from gradscope.api.per_example import per_example
from gradscope.api.rank import rank
from gradscope.api.report import report
from gradscope.api.shapes import shapes
from gradscope.api.track import track
from gradscope.base.errors import GradscopeError
from gradscope.version import __version__

if TYPE_CHECKING:
    from gradscope.analysis.training.callback import GradientLogger
    from gradscope.api.recorder import FlightRecorder
    from gradscope.api.result import Result, open
    from gradscope.run.scope import Scope

# Loaded on first use, because importing TensorFlow takes seconds.
_HOMES = {
    "FlightRecorder": "api.recorder",
    "GradientLogger": "analysis.training.callback",
    "Result": "api.result",
    "Scope": "run.scope",
    "open": "api.result",
}

__all__ = [
    "FlightRecorder",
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
