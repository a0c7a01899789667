"""Which of a row's values are real, at the places that an attribution is about."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import tensorflow as tf

from gradscope.data import Batch
from gradscope.engine import graphs
from gradscope.engine.engine import Engine
from gradscope.engine.program import Program
from gradscope.engine.request import Place
from gradscope.engine.rows.mapping import Mapped
from gradscope.engine.trace.holding import is_length, mask_sources, mask_tests
from gradscope.engine.trace.masks import Mask, Masks
from gradscope.engine.trace.sites import Site, find_sites, hooks_for
from gradscope.models import dialect
from gradscope.models.failures import explained
from gradscope.models.forward import Feed, Forward, forward
from gradscope.run.programs import site_shapes

Flags = dict[Place, np.ndarray]  # in the shape of each place's values

_REORDERING = ("Transpose", "Reverse", "Roll", "Gather")


@dataclass(frozen=True)
class Survey:
    values: dict[Place, tf.Tensor] = field(default_factory=dict)
    real: dict[Place, tf.Tensor] = field(default_factory=dict)
    # Masks of the right shape that were made for other tensors. The gradient says if they apply.
    possible: dict[Place, list[tf.Tensor]] = field(default_factory=dict)
    # Those that come from another sequence, which may merely be as long as this one.
    foreign: dict[Place, list[tf.Tensor]] = field(default_factory=dict)


class Padding:
    """For the places at which a program takes gradients."""

    def __init__(self, engine: Engine, program: Program) -> None:
        self._engine, self._program = engine, program
        self._shapes = {p._replace(of=""): shape for p, shape in site_shapes(program).items()}
        run = engine.structure.run
        masked = bool(mask_sources(run) or mask_tests(run))
        self._exists = masked or bool(program.request.sizes or program.plan.row.inputs.lengths)
        # By position among the inputs: the value that marks padding, and the places that it marks.
        self._marks: dict[int, tuple[int, list[Place]]] = {}
        self.mask_inputs: list[str] = []

    @property
    def exists(self) -> bool:
        return self._exists or bool(self._marks)

    def find_mask_inputs(self, trial: Batch, data: Batch, moves: bool) -> None:
        """An input is a mask if a layer takes it as one, or if it switches another's steps off.

        The second takes some passes to learn, so after the first it is asked only if inputs move.
        """
        structure = self._engine.structure
        declared, self._marks, self.mask_inputs = mask_sources(structure.run), {}, []
        for number, port in enumerate(structure.inputs):
            x, own = data.x[number], Place("input", port.name)
            if port.name not in self._engine.objective.encodings.plain or x.dtype == object:
                continue
            steps = _steps(x).shape[1:]
            others = [p for p, s in self._shapes.items() if p != own and s[: len(steps)] == steps]
            given = structure.run.feed.x[number]
            is_taken = given.op in declared and len(np.unique(x)) <= 2
            may_switch = others and steps and steps[0] > 1 and np.isin(x, (0, 1)).all()
            if may_switch and (moves or not is_taken):
                for off in (0, 1):
                    if places := self._switched_off(trial, number, off, others):
                        self._marks[number] = off, places
            if number in self._marks or is_taken or is_length(structure.run, given):
                self.mask_inputs.append(port.name)

    def real(self, batch: Batch) -> Flags:
        real = {p: np.ones((len(batch), *shape), bool) for p, shape in self._shapes.items()}
        if self._exists:
            survey = self._survey(batch)
            doubtful = any([*survey.possible.values(), *survey.foreign.values()])
            read = self._read(batch) if doubtful else {}
            for place, flags in real.items():
                flags &= survey.real[place]
                for masks, is_foreign in ((survey.possible, False), (survey.foreign, True)):
                    for mask in masks[place]:
                        applies = _applies(mask, read[place], every_step=is_foreign)
                        flags[applies] &= mask[applies]
        for number, (off, places) in self._marks.items():
            for place in places:
                steps = _steps(batch.x[number]) != off
                real[place] &= np.expand_dims(steps, tuple(range(steps.ndim, real[place].ndim)))
        for place, flags in real.items():
            flags &= place.name not in self.mask_inputs
        return real

    def values(self, batch: Batch) -> dict[str, np.ndarray]:
        """The values at each input's site: the input itself, or its encoding."""
        if self._engine.objective.encodings.sites:
            return {place.name: x for place, x in self._survey(batch).values.items()}
        ports, dtype = self._engine.signature.inputs, self._engine.network.dtype.name
        return {
            port.name: x.astype(dtype)
            for port, x in zip(ports, batch.x, strict=True)
            if Place("input", port.name) in self._shapes
        }

    def _survey(self, batch: Batch) -> Survey:
        with explained("the model failed on this data"), self._engine.structure.guarded():
            return graphs.map_tensors(np.asarray, self._surveyor(self._engine.feed(batch)))

    def _switched_off(
        self, trial: Batch, number: int, off: int, places: list[Place]
    ) -> list[Place]:
        """The places whose later steps, and only they, lose their gradient at the value `off`."""
        read = []
        for later in (1 - off, off):
            x = [x.copy() for x in trial.x]
            x[number][:, :1], x[number][:, 1:] = 1 - off, later
            read.append(self._read(replace(trial, x=tuple(x))))
        whole, cut = read
        return [
            p
            for p in places
            if whole[p][:, 1:].any() and cut[p][:, :1].any() and not cut[p][:, 1:].any()
        ]

    def _read(self, batch: Batch) -> Flags:
        """Where the gradient is not zero."""
        found: Flags = {}
        for place, gradient in self._program(self._engine.feed(batch)).sites.items():
            place = place._replace(of="")
            found[place] = found.get(place, False) | (np.asarray(gradient) != 0)
        return found

    @cached_property
    def _surveyor(self) -> Mapped[Survey]:
        objective, request = self._engine.objective, self._program.request

        def one_row(feed: Feed) -> Survey:
            with forward(objective.network, feed, hooks_for(objective, request, feed)) as run:
                values = objective.values(run)
                sites = find_sites(run, objective, request, values)
            masks, tests, found = Masks(run), mask_tests(run), Survey()
            used = graphs.upstream(values.values())
            for place in self._shapes:
                site = sites[place]
                if place.kind == "input":
                    real, possible = _at_input(run, site, masks, tests, used)
                else:
                    real, possible = masks.real(site.value), []
                real = tf.ones_like(site.value, tf.bool) if real is None else real
                found.real[place] = site.as_row(real)
                found.possible[place], found.foreign[place] = [], []
                for mask in possible:
                    kind = found.foreign if _is_foreign(run, mask, site) else found.possible
                    kind[place].append(site.as_row(mask))
                found.values[place] = site.as_row(tf.cast(site.value, objective.network.dtype))
            return found

        with explained("the model's masks cannot be read"):
            row = graphs.Traced(one_row, self._program.plan.row.inputs, rows=1)
            self._engine.structure.protect(row)
        return Mapped(row, self._engine.structure, lambda survey: survey)


def _at_input(
    run: Forward, site: Site, masks: Masks, tests: list[tf.Operation], used: set[tf.Operation]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Where the site is real by its own length and mask, and the other masks that may apply."""
    value, real = site.value, tf.ones_like(site.value, tf.bool)
    for x, length in zip(run.feed.x, run.feed.lengths, strict=False):
        if x is value and length is not None:
            real &= Mask.of(tf.sequence_mask(length, x.shape[1])).over(x)
    # A Functional model makes a mask twice, so its use shows at the comparisons of the same tensor.
    compared = {_compared(op) for op in tests if op in used}
    own = [
        mask
        for tensor in [value, *_masked_copies(run, value)]
        for mask in masks.attached(tensor)
        if mask.fits(value)
        and any(_compared(op) in compared for op in graphs.upstream([mask.tensor]) & {*tests})
    ]
    if own:
        return real & own[0].over(value), []
    return real, list(_possible(run, site, masks, tests))


def _is_foreign(run: Forward, mask: tf.Tensor, site: Site) -> bool:
    others = graphs.upstream([mask]) - graphs.upstream([site.value])
    return any(x.op in others and x.shape[1:].num_elements() != 1 for x in run.feed.x)


def _applies(mask: np.ndarray, read: np.ndarray, every_step: bool) -> np.ndarray:
    """The rows whose gradient keeps to the mask. After max pooling it may do so by chance."""
    applies = _in_row(read & mask) & ~_in_row(read & ~mask)
    if every_step:
        features = tuple(range(2, mask.ndim))
        applies &= ~_in_row(np.asarray(mask.any(features) & ~read.any(features)))
    return np.asarray(applies)


def _compared(test: tf.Operation) -> tf.Operation:
    return graphs.origin(test.inputs[0]).op


def _masked_copies(run: Forward, value: tf.Tensor) -> Iterator[tf.Tensor]:
    """The outputs of the Masking layers that take this value as it is."""
    for calls in run.calls.values():
        for call in calls:
            if dialect.is_a(call.layer, "Masking") and graphs.origin(call.input) is value:
                yield call.outputs[0]


def _possible(
    run: Forward, site: Site, masks: Masks, tests: list[tf.Operation]
) -> Iterator[tf.Tensor]:
    value = site.value
    candidates = {id(mask.tensor): mask for mask in masks.all()}
    for op in tests:  # a mask that is applied by hand may be true at either kind of position
        users = [user for user in op.outputs[0].consumers() if user.type in ("Any", "All")]
        answer = tf.cast((users or [op])[0].outputs[0], tf.bool)
        answer = answer[..., 0] if answer.shape[2:][-1:] == [1] else answer
        candidates |= {id(flags): Mask.of(flags) for flags in (answer, ~answer)}
    for mask in candidates.values():
        if mask.fits(value):
            yield mask.over(value)
        elif value.shape[:1].concatenate([None]).is_compatible_with(mask.shape) and value.shape[2:]:
            yield from _cut_short(mask, value)
    for calls in run.calls.values():
        for call in calls:
            if dialect.is_a(call.layer, "Masking") and masks.attached(call.outputs[0]):
                yield from _carried_back(call.input, masks.real(call.outputs[0]), site)


def _cut_short(mask: Mask, value: tf.Tensor) -> Iterator[tf.Tensor]:
    """The mask of a ragged row is only as long as the row."""
    if mask.shape[1] is None and (width := value.shape[1]) and mask.tensor.shape.rank == 2:
        flags = tf.cast(mask.tensor, tf.bool)[:, :width]
        flags = tf.pad(flags, [[0, 0], [0, width - tf.shape(flags)[1]]])
        yield Mask.of(tf.ensure_shape(flags, value.shape[:2])).over(value)


def _carried_back(masked: tf.Tensor, real: tf.Tensor, site: Site) -> Iterator[tf.Tensor]:
    """Where the site's values change places before a Masking layer, as in a Reshape."""
    if not dialect.is_float(masked) or not graphs.has_gradient_path(site.tensors[0], [masked]):
        return
    between = graphs.upstream([masked]) & graphs.downstream(site.tensors)
    moves = any(op.type.startswith(_REORDERING) for op in between)
    if moves or not masked.shape[:-1].is_compatible_with(site.value.shape[:-1]):
        to_real, to_padding = (
            tf.reshape(
                tf.gradients(masked, site.tensors[0], tf.cast(flags, masked.dtype))[0],
                tf.shape(site.value),
            )
            for flags in (real, ~real)
        )
        yield tf.not_equal(to_real, 0) | tf.equal(to_padding, 0)


def _steps(x: np.ndarray) -> np.ndarray:
    return x[..., 0] if x.ndim > 2 and x.shape[-1] == 1 else x


def _in_row(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.reshape(len(flags), -1).any(axis=1))
