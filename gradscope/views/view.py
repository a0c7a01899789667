"""What every kind of result shows, unless its view says otherwise."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gradscope.base.text import counted
from gradscope.store import Stored
from gradscope.store.lazy import blocks
from gradscope.views.drawing.blocks import Block, Chart
from gradscope.views.reading import frames
from gradscope.views.sections import distributions, flow, gradients

VIEWS: dict[str, type["View"]] = {}  # by command


class View:
    command = title = ""

    def __init_subclass__(cls) -> None:
        VIEWS[cls.command] = cls

    def __init__(self, result: Stored) -> None:
        self.result = result
        self.title = self.title or str(result.attrs.get("command", "Result"))

    def heading(self) -> tuple[str, list[str]]:
        """The title with the files' names, and some facts of the run."""
        result, title, facts = self.result, self.title, []
        for word, name in (("of", "model"), ("on", "data")):
            if isinstance(path := result.attrs.get(name), str):
                title += f" {word} {Path(path).name}"
        if "examples/index" in result:
            split = f" of the {part} split" if (part := result.attrs.get("split")) else ""
            facts.append(counted(len(result["examples/index"]), "example") + split)
        if isinstance(objective := result.attrs.get("objective"), str):
            facts += filter(None, [f"objective: {objective}", result.attrs.get("summed")])
        if "examples/loss" in result and (losses := result["examples/loss"]).size:
            with np.errstate(all="ignore"):
                total = sum(block.sum(dtype=np.float64) for block in blocks(losses))
            facts.append(f"mean {total / losses.size:.4g}")
        return title, [", ".join(facts)] if facts else []

    def headline(self) -> Iterator[str]:
        """The sentences that open a report."""
        yield from flow.headline(self.result)
        yield from gradients.tuning(self.result)

    def table(self, width: int, full: bool) -> Iterable[Block]:
        """For a terminal of this width, or a notebook. Unless `full`, it may leave rows out."""
        return gradients.table(self.result, full)

    def sections(self) -> Iterator[Block]:
        """For a report."""
        yield from flow.section(self.result)
        yield from distributions.of_examples(self.result)
        yield from distributions.of_gradients(self.result)

    def plot(self) -> list[Chart]:
        """The panels of `Result.plot`."""
        return flow.plot(self.result)

    def frame(self) -> Iterator[frames.Frame]:
        """The table of --csv and `to_pandas`, some rows at a time."""
        return frames.by_rows(self.result, frames.of_examples(self.result))
