"""All that decides EK-FAC's factors, in a form that another run can be compared with.

It goes by values, so files may be copied, saved again or given as live objects.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradscope.analysis.influence.scoring import Scoring
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.text import counted
from gradscope.data import Batch
from gradscope.run.identity import check_witness, witness
from gradscope.run.job import Arrays, BatchResult, Job
from gradscope.run.loop import Loop, Rows
from gradscope.run.setup import Setup
from gradscope.version import __version__

_HASHED_ROWS, _TRIED_ROWS = 16, 16
_ROLES = "inputs", "labels", "sample weights", "lengths"


@dataclass(frozen=True)
class Origin:
    facts: dict[str, str]
    witness: Arrays  # of what the model and its loss compute

    @classmethod
    def of(cls, job: Scoring) -> "Origin":
        setup, weights = job.setup, job.program.request.weights
        values = []
        for number in job.snapshots:
            with job.snapshots.at(number):
                values.append(_values(setup))
        with job.snapshots.at(len(values) - 1):
            seen = witness(_Losses(job))
        facts = {
            "version": __version__,
            "chosen": f"{listing(weights, 3)} {_digest(weights)}",
            "checkpoints": str(len(job.snapshots.paths)),
            "values": _digest(values),
            "objective": setup.engine.objective.description,
            "seed": str(setup.options["seed"]),
            "training": str(bool(setup.options["training"])),
            "rows": f"{len(setup.data)} {_digest(setup.data.index.tolist())}",
        }
        return cls(facts | _contents(setup), seen)

    def differences(self, now: "Origin") -> list[str]:
        """What these factors were made for, where the present run has something else."""
        if (version := self.facts["version"]) != now.facts["version"]:
            return [f"version {version} of gradscope"]
        other = {name for name, fact in now.facts.items() if self.facts.get(name) != fact}
        if found := list(self._named(other)):
            return found
        try:
            check_witness(self.witness, now.witness)
        except GradscopeError:
            return ["a model or a loss with other operations or settings"]
        return []

    def _named(self, other: set[str]) -> Iterator[str]:
        facts = self.facts
        if "chosen" in other:
            yield Message("another choice of {--weights=} ({})", facts["chosen"].rpartition(" ")[0])
        if (count := int(facts["checkpoints"])) and other & {"checkpoints", "values"}:
            yield Message("other {--checkpoints=} ({})", counted(count, "file"))
        elif "checkpoints" in other:
            yield Message("a run without {--checkpoints=}")
        elif "values" in other:
            yield "a model with other values in its weights or vocabularies"
        if "objective" in other:
            yield f"another objective ({facts['objective']})"
        if "seed" in other:
            yield Message("{--seed {}}", facts["seed"])
        if "training" in other:
            with_or = "with" if facts["training"] == "True" else "without"
            yield Message("a run {} {--training}", with_or)
        if "rows" in other:
            yield f"another choice of rows ({counted(int(facts['rows'].split()[0]), 'row')})"
        else:
            yield from (f"rows with other {role}" for role in _ROLES if role in other)


class _Losses(Job):
    """A witness that no query enters: a job's operations, and the losses of a few rows."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.setup)
        self.program = job.program

    def step(self, batch: Batch) -> BatchResult:
        rows = self.setup.data.spread(_TRIED_ROWS)  # one row may be blank, or weigh nothing
        parts = Rows(len(rows), lambda start, stop: rows.take(slice(start, stop)))
        losses = Loop(self.batch_size).each(self.setup.predictions.losses, parts)
        return BatchResult({("losses",): np.concatenate(losses)})


def _values(setup: Setup) -> str:
    """Of every weight, chosen or not, and of the vocabularies, which no graph shows."""
    names, digest = setup.engine.names, hashlib.sha256()
    for weight in names.weights.values():
        digest.update(_bytes(np.asarray(weight.variable)))
    for layer in names.layers.values():
        if hasattr(layer, "get_vocabulary"):
            digest.update(_bytes(np.array(layer.get_vocabulary(), object)))
    return digest.hexdigest()


def _contents(setup: Setup) -> dict[str, str]:
    """Of every row as the model gets it, so that no option for reading them needs comparing."""
    data = setup.data

    def step(batch: Batch) -> list[str]:
        roles = batch.x, batch.y, batch.sample_weight, batch.lengths
        return [
            _digest([a if a is None else hashlib.sha256(_bytes(a)).hexdigest() for a in arrays])
            for arrays in roles
        ]

    rows = Rows(len(data), lambda start, stop: data.any_rows(data.index[start:stop]), ahead=True)
    found = Loop(_HASHED_ROWS, setup.progress).each(step, rows, "Hashing the rows")
    return {
        role: _digest(parts) for role, parts in zip(_ROLES, zip(*found, strict=True), strict=True)
    }


def _bytes(values: np.ndarray) -> bytes:
    content = repr(values.tolist()).encode() if values.dtype.kind in "OSUT" else values.tobytes()
    return repr(values.shape).encode() + content


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
