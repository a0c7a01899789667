"""The objective and its input gradients at points other than the data's own."""

from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from gradscope.analysis.attribution.padding import Padding
from gradscope.base.errors import GradscopeError, listing
from gradscope.data import Batch
from gradscope.engine import graphs
from gradscope.engine.engine import Engine
from gradscope.engine.program import Program
from gradscope.engine.request import Request, Results
from gradscope.engine.trace.holding import has_hidden_mask, mask_tests
from gradscope.models.dialect import is_float
from gradscope.run.loop import Loop, data_rows
from gradscope.run.programs import as_arrays, missing_sites, site_shapes
from gradscope.run.setup import Setup

REQUEST = Request(inputs=True, values=True)
_TRIAL_ROWS, _JUDGED_ROWS = 4, 64

Points = dict[str, np.ndarray]  # by input; for token ids, the embedding's output


@dataclass
class MovableBatch:
    """A batch whose inputs can be moved. Each row keeps its labels, class, masks and dropout."""

    engine: Engine
    request: Request
    batch: Batch
    points: Points  # the batch's own
    real: Points  # which of their values are no padding, and so may move
    classes: Points
    loop: Loop  # for more points than the batch has rows
    holds: bool  # whether moving could change a mask

    def at(self, rows: np.ndarray, points: Points) -> tuple[np.ndarray, Points]:
        """The objective and its gradients, for these positions in the batch moved to `points`."""
        feed = self.engine.feed(self.batch.take(rows))
        x, embedded = list(feed.x), {}
        floats = {
            port.name: number
            for number, port in enumerate(self.engine.signature.inputs)
            if port.name in self.engine.objective.encodings.plain and is_float(x[number])
        }
        for name, point in points.items():
            own = self.points[name][rows]
            point = np.where(self.real[name][rows], point, own).astype(own.dtype)
            if name in floats:
                x[floats[name]] = tf.cast(point, x[floats[name]].dtype)
            else:
                embedded[name] = tf.constant(point)
        feed = replace(
            feed,
            x=tuple(x),
            embedded=embedded,
            real=feed.x if self.holds else (),
            classes={role: tf.constant(held[rows]) for role, held in self.classes.items()},
        )
        results = as_arrays(self.engine.run(self.request, feed))
        gradients = {
            place.label: np.where(self.real[place.name][rows], gradient, 0)
            for place, gradient in results.sites.items()
        }
        return results.loss.astype(np.float64), gradients


class Mover:
    """Makes the batches of a run movable. `program` answers REQUEST."""

    def __init__(self, setup: Setup, program: Program, padding: Padding, size: int) -> None:
        self.setup, self.program, self.padding, self._loop = setup, program, padding, Loop(size)
        self.sites = {place.name for place in site_shapes(program)}
        if not self.sites:
            reasons = (f"'{place.label}': {why}" for place, why in missing_sites(program).items())
            raise GradscopeError(
                f"no input has a gradient, so there is nothing to attribute ({listing(reasons)}).\n"
                "For the gradient at a layer's output, use: gradscope intermediate"
            )
        if has_hidden_mask(setup.engine.structure.run):
            raise GradscopeError.of(
                "the model masks its input inside a loop or an inner graph, where the mask "
                "cannot be held fixed as the input moves.\n"
                "Use {--method gradient} or times-input, without {--check}."
            )
        self._holds = self._may_change_masks()
        self.trial = Loop().first(self.movable, data_rows(setup.data, stop=_TRIAL_ROWS))

    def movable(self, batch: Batch, results: Results | None = None) -> MovableBatch:
        engine = self.setup.engine
        results = results or as_arrays(self.program(engine.feed(batch)))
        return MovableBatch(
            engine,
            self.program.request,
            batch,
            {
                place.name: values
                for place, values in results.values.items()
                if place.name in self.sites
            },
            {place.name: real for place, real in self.padding.real(batch).items()},
            results.classes,
            self._loop,
            self._holds,
        )

    def _may_change_masks(self) -> bool:
        """Or the ids that are read from an input of floats."""
        structure, embedded = (
            self.setup.engine.structure,
            self.setup.engine.objective.encodings.sites,
        )
        run = structure.run
        calls = [run.calls[e.layer][e.number] for e in embedded.values()]
        numbers = graphs.downstream(
            x
            for port, x in zip(structure.inputs, run.feed.x, strict=True)
            if port.name in self.sites - embedded.keys()
        )
        moved = numbers | graphs.downstream(call.outputs[0] for call in calls)
        return not moved.isdisjoint(mask_tests(run)) or any(
            c.outputs[0].op in numbers for c in calls
        )


def padding_of(setup: Setup, program: Program, moves: bool = True) -> Padding:
    """At the inputs, of which some may be the masks of others."""
    padding = Padding(setup.engine, program)
    if len(setup.engine.signature.inputs) > 1:
        with setup.all_data(_JUDGED_ROWS) as data:
            judged = data.read(0, len(data))
        trial = data_rows(setup.data, stop=_TRIAL_ROWS)
        Loop().first(lambda batch: padding.find_mask_inputs(batch, judged, moves), trial)
    return padding


def by_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One number a row, shaped to multiply the rows of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def row_sums(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).sum(axis=1, dtype=np.float64)
