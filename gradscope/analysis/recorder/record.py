"""A verdict as a result, with its model and batch beside it. What cannot be written is skipped."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradscope import store
from gradscope.analysis.clauses import seen_and_advice
from gradscope.analysis.recorder import files
from gradscope.analysis.recorder.inquest import Inquest, Verdict
from gradscope.analysis.recorder.numbering import Guilty
from gradscope.analysis.recorder.scene import Scene
from gradscope.analysis.recorder.watch import Alarm
from gradscope.analysis.samples import keep_samples
from gradscope.base.errors import GradscopeError
from gradscope.models.failures import explained
from gradscope.run.binding import preprocessor_of
from gradscope.store import Stored, Writer
from gradscope.store.result import edited
from gradscope.store.sinks import save
from gradscope.store.target import save_model
from gradscope.version import __version__

_SAMPLES = 12


def record(inquest: Inquest, verdict: Verdict, output: Path, samples: bool) -> Stored:
    alarm, step = inquest.alarm, verdict.step
    attrs = {"command": "failure", "versions": {"gradscope": __version__}}
    with Writer(None, rows=0, attrs=attrs, samples=samples) as writer:
        failure = {"kind": alarm.kind, "epoch": inquest.tape.taken[step].epoch, "step": step}
        writer.record("failure", failure | {"seen_at": max(alarm.step, step)})
        writer.note(*verdict.notes)
        _history(writer, inquest)
        scene, path, named = None, None, verdict.findings[0].rows.rows
        with _skipping(writer, "The batch was not examined"):
            scene = inquest.scene(step)
            keep_samples(writer, scene.setup, named[:_SAMPLES])
        writer.record(
            "findings",
            [
                f.record(None) | {"positions": f.rows.rows, "in_data": False}
                for f in verdict.findings
            ],
        )
        with _skipping(writer, "Nothing was written"):
            path = files.claim(output)
        if path:
            _save_pair(writer, inquest, step, scene if samples else None, path)
        result = writer.commit()
    return _saved(result, path) if path else result


def guilty_rows(inquest: Inquest, verdict: Verdict) -> Guilty | None:
    if not len(positions := verdict.findings[0].rows.rows):
        return None
    scene = inquest.scene(verdict.step)
    rows, preprocessor = scene.setup.first(scene.rows), preprocessor_of(inquest.tape.model)
    return Guilty(positions, rows.take(positions), scene.engine.signature, preprocessor)


def numbered(result: Stored, guilty: Guilty, data: object) -> Stored:
    """With its rows' numbers in the data. A position must never pass for one."""
    try:
        with explained("it failed"):
            fields, doubts = guilty.found_in(data)
    except GradscopeError as error:
        why = seen_and_advice(error.message)[0]
        fields, doubts = {"examples": []}, ["The rows were not looked up in the data: " + why]
    return _amended(result, {}, fields | {"in_data": True}, doubts)


def worsened(result: Stored, alarm: Alarm) -> Stored:
    """An earlier failure, from which the run has not recovered. Its guilty step stays."""
    later = "the output is constant" if alarm.kind == "collapse" else "training is NaN or infinite"
    message = result.records["findings"][0]["message"]
    message += f" The loss stays high, and by step {alarm.step:,} {later}."
    failure = {"kind": alarm.kind, "seen_at": alarm.step}
    return _amended(result, failure, {"message": message, "severity": "error"})


def _amended(
    result: Stored,
    failure: Mapping[str, object],
    finding: Mapping[str, object],
    warnings: Sequence[str] = (),
) -> Stored:
    """With these fields of the failure and of the first finding, in memory and in its file."""
    about, (first, *others) = result._about, result.records["findings"]
    records = {
        "failure": about.records["failure"] | failure,
        "findings": [first | finding, *others],
    }
    about = replace(about, records=records, warnings=[*about.warnings, *warnings])
    whole = Stored({key: array[...] for key, array in result._stored.items()}, about)
    if result.path:
        result.close()
    return _saved(whole, result.path) if result.path else whole


def _saved(result: Stored, path: Path) -> Stored:
    try:
        save(result, path, force=False)
        return store.open(path)
    except GradscopeError as error:
        text = "The result was not written: " + error.message
        return edited(result, lambda about: replace(about, warnings=[*about.warnings, text]), True)


@contextmanager
def _skipping(writer: Writer, what: str) -> Iterator[None]:
    try:
        with explained("it failed"):
            yield
    except GradscopeError as error:
        writer.warn(f"{what}: " + seen_and_advice(error.message)[0])


def _history(writer: Writer, inquest: Inquest) -> None:
    """The replay has every step's own loss, which the run's logs may have blurred."""
    losses = {call.step: call.loss for call in inquest.tape.logged}
    losses |= {step: reading.loss for step, reading in inquest.readings.items()}
    steps = sorted(step for step, loss in losses.items() if loss is not None)
    writer.put(("history", "step"), np.array(steps, np.int64))
    writer.put(("history", "loss"), np.array([losses[step] for step in steps], float))
    if inquest.rates(inquest.alarm.step):
        writer.put(("history", "learning_rate"), np.array([max(inquest.rates(n)) for n in steps]))


def _save_pair(
    writer: Writer, inquest: Inquest, step: int, scene: Scene | None, path: Path
) -> None:
    model, batch = path.with_suffix(files.MODEL), path.with_suffix(files.BATCH)
    with _skipping(writer, f"{model.name} was not written"):
        inquest.replay.seek(step)
        save_model(inquest.replay.model, model)
    try:
        with _skipping(writer, f"{batch.name} was not written"):
            if scene:
                files.save_batch(batch, scene.engine.signature, scene.setup.first(scene.rows))
    finally:
        if not batch.stat().st_size:
            batch.unlink()
    if model.exists() and batch.exists():
        writer.note(
            f"{model.name} is the model just before step {step:,}, and {batch.name} is that step's "
            "batch. Every command takes the two."
        )
