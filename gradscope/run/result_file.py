"""The file that a run's result goes to, with attributes that are enough to repeat the run."""

from collections.abc import Collection, Mapping
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf

from gradscope.base.options import IN_ONE_GO
from gradscope.models.dialect import keras_of
from gradscope.run import caveats
from gradscope.run.identity import files_in, identity, model_hash
from gradscope.run.options import as_json, meaning, unused
from gradscope.run.setup import Setup
from gradscope.store import Writer
from gradscope.version import __version__


def writer_for(
    setup: Setup,
    command: str,
    arguments: Mapping[str, object],
    ignores: Collection[str] = (*IN_ONE_GO, "vocabulary"),
    rows: int | None = None,
) -> Writer:
    """`ignores` names the shared options that this command has no use for."""
    options, opened, output = setup.options, setup.opened, setup.options["output"]
    described = as_json({**arguments, **meaning(options)})
    model, data = (str(part) if isinstance(part, str | Path) else None for part in setup.given)
    attrs = {
        "command": command,
        "options": described,
        "objective": (objective := setup.engine.objective).description,
        "summed": objective.summed,
        "model": model,
        "model_hash": model_hash(setup) if output else opened.digest or None,
        "data": data,
        "split": setup.data.split or None,
        "classes": setup.data.class_names,
        "versions": {
            "gradscope": __version__,
            "tensorflow": tf.__version__,
            "keras": keras_of(opened.model).__version__,
            "numpy": np.__version__,
            "h5py": h5py.__version__,
        },
    }
    resume = None
    if output is not None and "resume" not in ignores:
        resume = {"command": command, **identity(setup, arguments), "options": described}
    writer = Writer(
        output,
        rows=rows or len(setup.data),
        attrs={name: value for name, value in attrs.items() if value is not None},
        protect=[
            *opened.files,
            *setup.data.files,
            *files_in(arguments),
            *filter(Path.is_file, files_in(options)),
        ],
        force=options["force"],
        samples=options["samples"],
        resume=resume,
        resuming=options["resume"],
    )
    writer.warn(*unused(options, objective, ignores, not opened.files, setup.given[1] is not None))
    return writer


def add_remarks(writer: Writer, setup: Setup) -> None:
    """Pass on what the loader, the reader and the engine have to say."""
    writer.note(*setup.opened.notes, *setup.data.notes, *caveats.notes(setup.engine))
    writer.warn(*setup.data.warnings, *caveats.warnings(setup.engine))
