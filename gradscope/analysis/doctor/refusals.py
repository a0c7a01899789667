"""What other commands refuse is a finding here: a `guess`, or labels that do not suit the loss."""

import os
from contextlib import suppress

import numpy as np

from gradscope.analysis.clauses import seen_and_advice
from gradscope.analysis.doctor.conclusion import conclude
from gradscope.analysis.doctor.experiments.experiment import Outcome, Wanted, experiment
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.doctor.losses import place_of
from gradscope.analysis.doctor.sample import Sample
from gradscope.base.errors import BadLabels, Doubt
from gradscope.base.messages import Message
from gradscope.base.options import Model, Options
from gradscope.data import Output
from gradscope.data.labels import adapt_labels
from gradscope.data.log import Excerpt, Log
from gradscope.run.options import as_json, meaning
from gradscope.run.reducers import RowSet
from gradscope.run.result_file import add_remarks, writer_for
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer
from gradscope.store.result import sources

_STRAY, _ROWS = 0.03, 1024  # a smaller share of bad labels is a fault of those rows


def of_doubt(doubt: Doubt, model: Model, data: object, options: Options, wanted: Wanted) -> Stored:
    files = {"model": model, "data": data}
    attrs: dict[str, object] = {"command": "doctor", "options": as_json(meaning(options))}
    attrs |= {
        role: str(path) for role, path in files.items() if isinstance(path, str | os.PathLike)
    }
    seen, advice = seen_and_advice(doubt.message)
    finding = Finding("guess", "error", ["the model and its data"], seen, advice)
    with Writer(
        options["output"], rows=0, attrs=attrs, protect=sources(attrs), force=options["force"]
    ) as writer:
        writer.record("findings", [finding.record(None)])
        writer.note("Nothing else was examined, as every other finding would rest on that guess.")
        if wanted.fix:
            writer.note(f"No repair was tried, so {wanted.fix.name} was not written.")
        return writer.commit()


def of_labels(
    error: BadLabels, model: Model, data: object, options: Options, wanted: Wanted
) -> Stored:
    with (
        Setup(model, data, options, optimizer=True, about_training=True, any_labels=True) as setup,
        writer_for(setup, "doctor", vars(wanted), ("vocabulary", "resume")) as writer,
    ):
        outputs, sample = setup.engine.signature.outputs, Sample(setup)
        position = [output.name for output in outputs].index(error.output)
        rows, y = sample.rows.index[:_ROWS], sample.rows.y[position][:_ROWS]
        bad = [row for n, row in enumerate(rows) if _is_refused(y[n : n + 1], outputs[position])]
        seen, advice = seen_and_advice(error.message)
        seen, where = "The labels do not suit the loss: " + seen, [place_of(setup.engine, position)]
        # Classes that are numbered from 1 put only the last out of range.
        shifted = y.dtype.kind in "iuf" and (y.min(), y.max()) == (1, outputs[position].classes)
        refused = np.isin(rows, bad)
        # One value below zero, beside labels that are in order, is a code and no class.
        is_code = len(np.unique(y[refused])) == 1 < len(np.unique(y[~refused]))
        if is_code and y[refused].max() < 0:
            advice = Message("If that value marks a missing label, drop these rows.")
        is_stray = refused.mean() < _STRAY or (is_code and y[refused].max() < 0)
        if is_stray and not shifted and not setup.data.class_names:
            advice = advice or Message("Few rows are so: mend or drop them.")
            named = RowSet.of(sorted(bad) if len(rows) == len(setup.data) else [])
            outcome = Outcome([Finding("loss-mismatch", "error", where, seen, advice, named)])
        else:
            advice = advice or Message("Make the last layer, the loss and the labels agree.")
            found = [Finding("loss-mismatch", "error", where, seen, advice)]
            outcome = experiment(setup, lambda: sample, found, wanted, writer.note, refused=True)
        writer.note("No row's gradient was examined, since the loss cannot take these labels.")
        writer.write_rows(0, {("examples", "index"): setup.data.index})
        add_remarks(writer, setup)
        conclude(writer, setup, outcome, wanted)
        return writer.commit()


def _is_refused(y: np.ndarray, spec: Output) -> bool:
    with suppress(BadLabels):
        adapt_labels(y, spec, np.dtype(np.float32), Excerpt("", np.arange(1), Log()))
        return False
    return True
