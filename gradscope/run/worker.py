"""The Ray actor. Importing this module leaves TensorFlow alone, so the actor can set it up."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gradscope.base.errors import GradscopeError, listing
from gradscope.models.runtime import import_tensorflow
from gradscope.store.target import Stopped, may_pass

if TYPE_CHECKING:
    from gradscope.base.options import Options
    from gradscope.run.job import Job


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs to build the driver's job again."""

    kind: "type[Job]"
    model: Any
    data: object
    arguments: Mapping[str, object]
    options: "Options"
    folder: str  # where relative paths start
    identity: dict[str, object]


class Worker:
    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._job: Job | None = None

    def step(self, assignment: list[Any], start: int) -> tuple[int, Any]:
        """The batch's steps and what its rows warned of; or the user's error.

        An error is returned, so that the driver raises the one that comes first in the data.
        """
        try:
            job = self._job = self._job or self._load(*assignment)
            from gradscope.run.loop import data_rows  # now that TensorFlow is set up

            (data := job.setup.data).log.clear()
            steps = job.loop.steps(job.step, data_rows(data, start, start + job.batch_size))
            return start, (list(steps), data.log)
        except GradscopeError as error:
            return start, (Stopped if may_pass(error) else GradscopeError)(error.message)

    def _load(self, assignment: Any) -> "Job":
        threading = import_tensorflow(quiet=True).config.threading
        with suppress(RuntimeError):  # an earlier attempt has set them
            threading.set_intra_op_parallelism_threads(self._cores)
            threading.set_inter_op_parallelism_threads(self._cores)
        import ray

        try:
            return _build(ray.get(assignment))
        except (GradscopeError, OSError) as error:
            raise Stopped(
                f"on the Ray node {platform.node()}: "
                + (error.message if isinstance(error, GradscopeError) else str(error))
                + "\nEvery node must see the same files under the same paths, and have the same "
                "packages."
            ) from error


def _build(assignment: Assignment) -> "Job":
    from gradscope.run.identity import identity

    with suppress(OSError):  # absolute paths need no such folder
        os.chdir(assignment.folder)
    setup = assignment.kind.set_up(
        assignment.model, assignment.data, assignment.options, assignment.arguments
    )
    mine, first = identity(setup, assignment.arguments), assignment.identity
    if other := [name for name in first | mine if mine.get(name) != first.get(name)]:
        raise GradscopeError(f"the {listing(other)} is not the one that this run began with.")
    return assignment.kind(setup, **assignment.arguments)
