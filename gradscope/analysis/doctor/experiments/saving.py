"""`--fix`: the model with the repairs that worked, as it is before any trial step."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gradscope.analysis.doctor.experiments.draft import Change, Draft
from gradscope.analysis.training.stepping import own_random_state
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import Message
from gradscope.models import dialect
from gradscope.models.failures import explained
from gradscope.models.loading.saved import read_saved
from gradscope.run.setup import Setup
from gradscope.store.target import save_model


def check_place(fix: Path, read: Iterable[object], force: bool) -> None:
    """Before any work is done."""
    if fix.suffix != ".keras":
        raise GradscopeError.of("{--fix=} writes a .keras file, and {} has another ending.", fix)
    if not fix.resolve().parent.is_dir():
        raise GradscopeError(
            f"cannot write {fix}: the folder {fix.resolve().parent} does not exist."
        )
    if not os.path.lexists(fix):
        return
    paths = [Path(path).expanduser() for path in read if isinstance(path, str | os.PathLike)]
    if fix.is_dir() or any(path.exists() and fix.exists() and fix.samefile(path) for path in paths):
        raise GradscopeError.of("{} is never overwritten. Give {--fix=} another name.", fix)
    if not force:
        raise GradscopeError.of(
            "{} exists. Give {--fix=} another name, or replace it with {--force}.", fix
        )


def save(setup: Setup, changes: Sequence[Change], fix: Path) -> str:
    """Returns what to tell the user."""
    if not changes:
        return f"No repair was shown to work, so {fix.name} was not written."
    with own_random_state(setup.options["seed"]), explained("the repaired model cannot be saved"):
        draft = Draft(setup.engine, changes)
        if draft.relabel:
            return (
                f"{fix.name} was not written: the repair changes y, and a model cannot hold that."
            )
        metrics = _metrics(setup)
        if any(change.code == "loss-mismatch" for change in changes):
            # Keras fits only this name to an output, and only where there are classes.
            classifies = str(draft.losses[0]).endswith("crossentropy")
            metrics = [name for name in metrics if classifies and name in ("accuracy", "acc")]
        draft.compile(metrics)
        save_model(draft.model, fix)
    kept = f"the metrics {', '.join(metrics)}" if metrics else "no metrics"
    return Message(
        "{} holds the repaired model, compiled with {} and ready for fit.", fix.name, kept
    )


def _metrics(setup: Setup) -> list[str]:
    """Those that were given by name."""
    given = setup.given[0]
    if isinstance(given, str | os.PathLike):
        found = read_saved(given).training.get("metrics")
    elif dialect.is_keras2(given):
        found = getattr(setup.opened.model.compiled_metrics, "_user_metrics", None)
    else:
        found = getattr(getattr(given, "_compile_metrics", None), "_user_metrics", None)
    if not isinstance(found, list | tuple) or setup.engine.signature.outputs[1:]:
        return []
    return [name for name in found if isinstance(name, str)]
