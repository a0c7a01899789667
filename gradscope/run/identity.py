"""What makes a run the same run: when it is resumed, and on each worker.

Its identity is that of its files. Its witness, saved with a checkpoint, is what it computes:
options and weights do not show a live model's loss or activations, or what a function closes over.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import named_files
from gradscope.engine import graphs
from gradscope.run.checkpoints import checkpoint_files
from gradscope.run.job import Job
from gradscope.run.reducers import to_state
from gradscope.run.setup import Setup
from gradscope.store import Key
from gradscope.version import __version__

WITNESS = "witness"
_OPERATIONS, _WEIGHTS = (WITNESS, "operations"), (WITNESS, "weights")
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-9}  # by the size in bytes of the model's coarsest floats


def identity(setup: Setup, arguments: Mapping[str, object]) -> dict[str, object]:
    found = {path: path.stat() for path in files_in(arguments) if path.is_file()}
    return {
        "model": model_hash(setup),
        "data": setup.data.fingerprint(),
        "version of gradscope": __version__,
        **{f"file {path}": [s.st_size, s.st_mtime_ns] for path, s in found.items()},
    }


def files_in(arguments: Mapping[str, object]) -> list[Path]:
    """What a run reads beside its model and data."""
    parts = checkpoint_files(named_files({"checkpoints": arguments.get("checkpoints")}))
    return [path for path in dict.fromkeys(named_files(arguments) + parts) if os.path.exists(path)]


def model_hash(setup: Setup) -> str:
    """Of its files, or of a live model's weights."""
    if setup.opened.digest:
        return setup.opened.digest
    digest = hashlib.sha256()
    for name, weight in setup.engine.names.weights.items():
        digest.update(name.encode(errors="replace") + np.asarray(weight.variable).tobytes())
    return digest.hexdigest()


def witness(job: Job) -> dict[Key, np.ndarray]:
    """The first row's results in brief, and a digest of the operations for what it cannot show."""
    found: dict[Key, np.ndarray] = {
        _OPERATIONS: np.array(_digest(job)),
        _WEIGHTS: np.array(job.program.request.weights, str),
    }
    found |= {(WITNESS, "same", name): np.array(text) for name, text in job.fingerprints.items()}
    if not job.engine.structure.unseeded:
        out = job.first_step
        tolerance = _TOLERANCES[job.engine.structure.precision]
        for key, values in (out.rows | to_state(out.totals)).items():
            if values.dtype.kind == "f":
                with np.errstate(all="ignore"):
                    size = np.abs(values).sum(dtype=np.float64)
                    found[WITNESS, "row", *key] = np.array([size, values.sum(), tolerance * size])
    return found


def check_witness(saved: dict[Key, np.ndarray], now: dict[Key, np.ndarray]) -> None:
    if not np.array_equal(saved.get(_WEIGHTS, []), now[_WEIGHTS]):
        cause = "other weights are trainable now"
    elif other := [key[2] for key in now if key[1] == "same" and saved.get(key) != now[key]]:
        cause = f"the {other[0]} has changed"
    elif saved[_OPERATIONS] != now[_OPERATIONS]:
        cause = "the model or its loss now runs other operations, or has other constants"
    elif saved.keys() != now.keys() or not _same_row(saved, now):
        cause = "the first row no longer gives the result that was saved for it"
    else:
        return
    advice = Message(
        "Repeat the interrupted command as it was, or leave out {--resume} to start afresh."
    )
    raise GradscopeError(f"cannot resume: {cause}.\n" + advice)


def _same_row(saved: dict[Key, np.ndarray], now: dict[Key, np.ndarray]) -> bool:
    rows = [key for key in saved if key[1] == "row"]
    # A gradient that is zero on paper is rounding noise, which another machine would not repeat.
    floor = 1e-2 * max((saved[key][2] for key in rows if np.isfinite(saved[key][2])), default=0)
    return all(
        np.allclose(saved[key][:2], now[key][:2], 0, np.nan_to_num(saved[key][2]) + floor, True)
        for key in rows
    )


def _digest(job: Job) -> str:
    """Without names, which count the layers made so far, and without text, which holds names."""
    digests = []
    for node in graphs.nodes(job.program.plan.row.graph):
        value = node.attr["value"].tensor if node.op == "Const" else None
        data = b"" if value is None or value.string_val else value.SerializeToString()
        numbers = sorted((name, a.f) for name, a in node.attr.items() if a.HasField("f"))
        digests.append(hashlib.sha256(f"{node.op} {numbers}".encode() + data).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
