"""What `rank` and `influence` share: scores from weight gradients, and the best rows by them."""

import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gradscope.analysis import describe
from gradscope.analysis.influence.snapshots import Snapshots
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.options import Patterns
from gradscope.base.text import counted
from gradscope.engine.request import Curvature, Form, Request
from gradscope.models.loading import copy_model, open_model
from gradscope.run.checkpoints import find_checkpoints
from gradscope.run.job import Arrays, Job, Passes
from gradscope.run.programs import measured_weights, no_gradient
from gradscope.run.reducers import Size
from gradscope.run.setup import Setup
from gradscope.store import Writer

if TYPE_CHECKING:
    from gradscope.analysis.influence.inverse import Inverse


def with_checkpoints(model: Any, pattern: Any) -> tuple[Any, list[str] | None]:
    """The model to run, and the checkpoints' paths. They are never loaded into a live model."""
    if pattern is None:
        return model, None
    paths = [str(path) for path in find_checkpoints(pattern)]
    if not isinstance(model, str | os.PathLike):
        model = copy_model(open_model(model).model)
    return model, paths


class Scoring(Job):
    about_training, ignores = True, ()

    def __init__(
        self,
        setup: Setup,
        weights: Patterns,
        checkpoints: list[str] | None,
        form: Form | None,
        project: int | None,
        method: str,
        damping: float | None,
        prepared: list[Arrays] | None,
    ) -> None:
        super().__init__(setup)
        self.method, self._damping, self._states = method, damping, prepared or []
        self.snapshots = Snapshots(self.engine, checkpoints)
        if checkpoints:  # MODEL's own weights may be untrained ones
            with self.snapshots.at(len(checkpoints) - 1):
                setup.check_classes(setup.data)
        self.predictions = setup.predictions
        self._inverses: dict[int, Inverse] = {}
        if not (form or project):  # the loss alone
            self.program = setup.program(self.predictions.request)
            return
        chosen = self.chosen_weights(weights)
        forms: list[Form] = [form, "norms"] if form == "kronecker" else [form] if form else []
        curvature: Curvature | None = None if method == "dot" else "balanced"
        self.program = setup.program(Request(chosen, frozenset(forms), curvature, project=project))
        reasons = no_gradient(self.program)
        if len(reasons) == len(chosen):
            raise GradscopeError(
                f"none of the chosen weights has a gradient ({chosen[0]}: "
                f"{reasons[chosen[0]]}).\n" + Message("Choose others with {--weights=}.")
            )

    @cached_property
    def solver(self) -> "type[Inverse] | None":
        if self.method == "dot":
            return None
        from gradscope.analysis.influence.inverse import INVERSES  # SciPy takes a while to import

        return INVERSES[self.method]

    def prepare(self, passes: Passes) -> list[Arrays]:
        self.fit(passes)
        return self._states

    def fit(self, passes: Passes, known: list[Arrays] | None = None) -> list[Arrays]:
        """Find each snapshot's inverse. Gives EK-FAC's factors, which may be `known` already."""
        paths, factors = [str(path) for path in self.snapshots.paths], []
        if self.solver:
            for number in self.snapshots:
                title = f", checkpoint {number + 1} of {len(paths)}" if paths else ""
                with self.snapshots.at(number):
                    inverse = self.solver(self.setup, measured_weights(self.program), {})
                    inverse.factors = known[number] if known else {}
                    inverse.fit(
                        passes, paths[number : number + 1], self._damping, self.solves(), title
                    )
                self._states.append(inverse.state)
                factors.append(inverse.factors)
        return factors

    def solves(self) -> int:
        """To how many gradients the inverse is applied."""
        return len(self.setup.data)

    def inverse(self, number: int) -> "Inverse | None":
        """At a snapshot, once prepared."""
        if not (self.solver and self._states):
            return None
        if number not in self._inverses:
            weights = measured_weights(self.program)
            self._inverses[number] = self.solver(self.setup, weights, self._states[number])
        return self._inverses[number]

    def remark(self, writer: Writer, size: Size) -> None:
        """Say what the scores are summed over, and which rows have none."""
        if paths := self.snapshots.paths:
            writer.note(
                f"Summed over {counted(len(paths), 'checkpoint')} "
                f"({listing((path.name for path in paths), most=3)}). "
                "Losses and predictions are the model's own."
            )
        if inverses := list(filter(None, map(self.inverse, self.snapshots))):
            dampings = [inverse.damping for inverse in inverses]
            record = inverses[0].describe(writer, dampings, bool(self._damping))
            writer.record("inverse", {"method": self.method, "damping": dampings} | record)
        describe.list_missing_weights(writer, self.engine, "norms", self.missing_weights)
        weights = self.engine.names.weights
        if names := [name for name in self.missing_weights if not weights[name].is_state]:
            writer.note(f"Frozen or without a gradient, so left out: {listing(names, 3)}.")
        if problem := describe.size_attributes(size)["note"]:
            unlisted = " Those rows are not listed." if size.bad_rows else ""
            writer.warn(f"Scores are {problem}.{unlisted}")
        describe.note_method(writer, self.setup, self.program)
