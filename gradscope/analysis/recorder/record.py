"""A verdict as a result, with its model and batch beside it. What cannot be written is skipped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradscope import store
from gradscope.analysis.clauses import seen_and_advice
from gradscope.analysis.doctor.finding import Finding
from gradscope.analysis.recorder import files
from gradscope.analysis.recorder.inquest import Inquest, Verdict
from gradscope.analysis.recorder.numbering import find_rows
from gradscope.analysis.recorder.scene import Scene
from gradscope.analysis.recorder.watch import Alarm
from gradscope.analysis.samples import keep_samples
from gradscope.base.errors import GradscopeError, listing
from gradscope.models.failures import explained
from gradscope.store import Stored, Writer
from gradscope.store.layout import About
from gradscope.store.result import edited
from gradscope.store.sinks import save
from gradscope.store.target import save_model
from gradscope.version import __version__

_SAMPLES = 12


def record(inquest: Inquest, verdict: Verdict, output: Path, data: object, samples: bool) -> Stored:
    alarm, step = inquest.alarm, verdict.step
    attrs = {"command": "failure", "versions": {"gradscope": __version__}}
    with Writer(None, rows=0, attrs=attrs, samples=samples) as writer:
        failure = {"kind": alarm.kind, "epoch": inquest.tape.taken[step].epoch, "step": step}
        writer.record("failure", failure | {"seen_at": alarm.step})
        writer.note(*verdict.notes)
        _history(writer, inquest)
        scene, path, named = None, None, verdict.findings[0].rows.rows
        with _skipping(writer, "The batch was not examined"):
            scene = inquest.scene(step)
            keep_samples(writer, scene.setup, named[:_SAMPLES])
        writer.record("findings", [_placed(f, scene, data, writer) for f in verdict.findings])
        with _skipping(writer, "Nothing was written"):
            path = files.claim(output)
        if path:
            _save_pair(writer, inquest, step, scene if samples else None, path)
        result = writer.commit()
    return _saved(result, path) if path else result


def worsened(result: Stored, alarm: Alarm) -> Stored:
    """An earlier spike, from which the run has not recovered. Its guilty step stays."""
    later = "the output is constant" if alarm.kind == "collapse" else "training is NaN or infinite"

    def edit(about: About) -> About:
        first, *others = about.records["findings"]
        message = f"{first['message']} The loss stays high, and by step {alarm.step:,} {later}."
        records = {
            "failure": about.records["failure"] | {"kind": alarm.kind, "seen_at": alarm.step},
            "findings": [first | {"message": message, "severity": "error"}, *others],
        }
        return replace(about, records=about.records | records)

    whole = Stored({key: array[...] for key, array in result._stored.items()}, edit(result._about))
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


def _placed(
    finding: Finding, scene: Scene | None, data: object, writer: Writer
) -> dict[str, object]:
    """With its rows' numbers in the data, where that was given."""
    positions = finding.rows.rows
    found = finding.record(None) | {"positions": positions.tolist(), "in_data": data is not None}
    if data is None or not len(positions) or not scene:
        return found
    found |= {"examples": []}  # a position must not pass for a row number
    with _skipping(writer, "The rows were not looked up in the data"):
        rows, notes = find_rows(data, scene.engine, scene.setup.first(scene.rows).take(positions))
        writer.note(*notes)
        if lost := [position for position, row in zip(positions, rows, strict=True) if not row]:
            writer.warn(
                f"No row of the data matches position {listing(lost)} of the batch, as happens "
                "where it is augmented or scaled on its way to `fit`."
            )
        pairs = sorted(zip(rows, positions.tolist(), strict=True), key=lambda pair: not pair[0])
        known = [row for row, _ in pairs if row]
        names = [row.name for row in known]
        found["positions"], found["examples"] = [p for _, p in pairs], [row.row for row in known]
        found["example_names"] = names if any(names) else None
    return found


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
