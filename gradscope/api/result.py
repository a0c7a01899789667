"""`Result`: a stored result that can show itself, and `open`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from gradscope import store
from gradscope.base.errors import GradscopeError
from gradscope.base.options import File
from gradscope.base.public import keyword_errors
from gradscope.store import Stored

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    class Printer(Protocol):
        def text(self, text: str) -> None: ...


def open(path: File) -> "Result":
    """Open a result file. Tensors are read only when indexed; TensorFlow is not imported."""
    return Result(store.open(path))


class Result(Stored):
    """The gradients of one run, by name.

    `result["dense1.kernel"]` is the command's main tensor for that name, and iteration gives those
    names in model order. A path such as `result["examples/loss"]` reaches any other tensor. Values
    are NumPy arrays, or for a file lazy arrays that read only the rows asked for.
    """

    def __init__(self, stored: Stored) -> None:
        vars(self).update(vars(stored))

    def __repr__(self) -> str:
        """The command's table."""
        from gradscope.views.results import as_text

        return self._shown(as_text)

    def _repr_html_(self) -> str:
        from gradscope.views.results import as_html

        return self._shown(as_html)

    def _repr_pretty_(self, printer: "Printer", cycle: bool) -> None:
        printer.text(repr(self))  # IPython would list a Mapping's items

    def to_pandas(self, name: str | None = None) -> "DataFrame":
        """The command's own table; or one tensor's, with a row for each index of its first axis.

        The name "examples" gives the table with a row for each example, whatever the command.
        """
        import pandas

        from gradscope.views.export import frames_of

        with keyword_errors():
            return pandas.concat(map(pandas.DataFrame, frames_of(self, name)), ignore_index=True)

    def plot(self) -> "Figure":
        """A matplotlib figure of what the command found."""
        import numpy as np

        from gradscope.views.kinds import view_of
        from gradscope.views.render.figures import figure

        with np.errstate(all="ignore"):
            charts = view_of(self).plot()
        if not charts:
            raise GradscopeError("this result holds no gradient to draw.")
        return figure(charts)

    def save(self, path: File, *, force: bool = False) -> Path:
        """Write a result file. It replaces one of the same command, any other only with `force`."""
        from gradscope.store.sinks import save

        with keyword_errors():
            save(self, path := Path(path).expanduser(), force)
        return path

    def _shown(self, show: Callable[[Stored], str]) -> str:
        try:
            return show(self)
        except GradscopeError:  # the file is closed
            return f"gradscope {self.attrs.get('command')} result, closed: {len(self)} tensors"
