"""The pass over the data, which gathers the evidence, and the checks that then judge it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np

from gradscope.analysis import describe
from gradscope.analysis.doctor import (
    batches,
    idle_terms,
    inputs,
    losses,
    missing,
    non_finite,
    outliers,
    refusals,
    through_time,
    trained,
    units,
    updates,
    zero,
)
from gradscope.analysis.doctor.activations import Activations, relative_logs
from gradscope.analysis.doctor.conclusion import conclude, folded
from gradscope.analysis.doctor.evidence import Evidence, float_arrays, row_sizes
from gradscope.analysis.doctor.experiments.draft import Draft
from gradscope.analysis.doctor.experiments.experiment import Outcome, Wanted, experiment
from gradscope.analysis.doctor.experiments.saving import check_place
from gradscope.analysis.doctor.tallies import histogram
from gradscope.analysis.training.stepping import own_random_state
from gradscope.base.errors import BadLabels, Doubt, GradscopeError
from gradscope.base.messages import as_message
from gradscope.base.options import File, Model, Options, parse
from gradscope.data import Batch
from gradscope.data.advice import too_long_for_ctc
from gradscope.engine.request import Request
from gradscope.models.patterns import choose_weights
from gradscope.run.driver import run
from gradscope.run.job import BatchResult, Job
from gradscope.run.programs import measured_weights
from gradscope.run.reducers import MOST_ROWS, RowSet, Size, Sum, Top, Totals
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer

# Causes come before their symptoms, and findings of one severity keep this order.
_OF_MODEL = [losses.check, inputs.check, updates.check, missing.check, units.check]
_OF_ROWS = [idle_terms.check, trained.check, zero.check, through_time.check, outliers.check]
_CHECKS = [non_finite.in_data, non_finite.check, *_OF_MODEL, *_OF_ROWS]
_BATCH_CHECKS = [non_finite.in_data, batches.check, *_OF_MODEL]
_JUDGED = ("pixels", "logits", "stale")  # other commands' warnings, which the findings settle
_AGAIN_ROWS = 256


def compute(
    model: Model, data: object, options: Options, fix: File | None, budget: float
) -> Stored:
    wanted = Wanted(None if fix is None else Path(fix).expanduser(), budget)
    if wanted.fix:
        check_place(wanted.fix, (model, data, options["output"]), options["force"])
    try:
        try:
            return run(Doctor, model, data, vars(wanted), options)
        except BadLabels as error:
            return refusals.of_labels(error, model, data, options, wanted)
    except Doubt as doubt:
        return refusals.of_doubt(doubt, model, data, options, wanted)


class Doctor(Job):
    command, ignores = "doctor", ()
    about_training = needs_optimizer = True

    def __init__(self, setup: Setup, fix: Path | None, budget: float) -> None:
        super().__init__(setup)
        self.wanted = Wanted(fix, budget)
        engine, frozen = self.engine, setup.options["include_frozen"]
        # A model that is wholly frozen is a finding here, where other commands refuse it.
        all_frozen = not frozen and not any(w.trainable for w in engine.names.weights.values())
        chosen, self._left_out = choose_weights(engine.names, None, frozen or all_frozen)
        self.program = setup.program(Request(chosen, frozenset(["norms"])), by_batch=True)
        self.coupling = setup.coupling(self.program)
        self.needs_batch = bool(self.coupling and self.coupling.needs_batch)
        self.weights = measured_weights(self.program)
        self.activations = Activations(self.program, setup.like())
        warnings = setup.data.warnings
        warnings[:] = [text for text in warnings if as_message(text).code not in _JUDGED]

    def step(self, batch: Batch) -> BatchResult:
        out, results = self.run(batch)
        at_sites, out.totals = self.activations(self.engine.feed(batch))
        at_weights = np.zeros((len(batch), len(self.weights)))
        for column, name in enumerate(self.weights):
            at_weights[:, column] = results.norms[name]
            out.totals["weight", name] = Size.of(at_weights[:, column] ** 2, batch.index)
        norms = np.sqrt(describe.row_squares(at_weights))
        out.rows |= {("norms", name): values for name, values in results.norms.items()}
        out.rows |= {("examples", "grad_norm"): norms.astype(self.dtype)}
        finite = np.isfinite(norms)
        out.totals |= {
            ("flow",): relative_logs(np.hstack([at_sites, at_weights]), self.activations.ends),
            ("loss",): Sum(out.rows["examples", "loss"].sum(dtype=float)),
            ("norms",): histogram(norms),
            ("norm sum",): Sum(norms[finite].sum()),
            ("highest",): Top.of(MOST_ROWS, norms[None], batch.index),
        }
        out.totals |= self._odd_rows(batch, out.rows["examples", "loss"], norms)
        if self.needs_batch:
            out.rows = {("examples", "index"): batch.index}
        return out

    def _odd_rows(self, batch: Batch, loss: np.ndarray, norms: np.ndarray) -> Totals:
        """Sort the rows by what can be told without tracing them."""
        totals: Totals = {}
        bad = ~np.isfinite(loss) | ~np.isfinite(norms)
        explained = np.zeros(len(batch), bool)
        weighted = []
        for key, values in float_arrays(self.engine.signature, batch).items():
            sizes = row_sizes(values)
            totals["sizes", *key] = histogram(sizes)
            # A loss that stays finite was meant to skip a missing label, so that is traced.
            at_fault = ~np.isfinite(sizes) & (~np.isfinite(loss) if key[0] == "labels" else bad)
            totals["bad data", *key] = RowSet.of(batch.index[at_fault])
            explained |= at_fault
            weighted += [sizes != 0] if key[0] == "sample weights" else []
        for output, labels in zip(self.engine.signature.outputs, batch.y, strict=True):
            if labels is not None and output.ctc:
                long = too_long_for_ctc(labels, output)
                totals["too long", output.name] = RowSet.of(batch.index[long])
        still = (norms == 0) & bool(self.weights) & ~bad
        unweighted = still & ~np.any(weighted, axis=0) & bool(weighted)
        kinds = {
            "bad": bad & ~explained,
            "unweighted": unweighted,
            "stuck": still & ~unweighted & (np.abs(loss) > zero.FITTED),
            "lossless": still & ~unweighted & (loss == 0),
        }
        return totals | {(kind,): RowSet.of(batch.index[rows]) for kind, rows in kinds.items()}

    def finish(self, writer: Writer, totals: Totals) -> None:
        evidence = Evidence(self.setup, self.program, self.activations, totals)
        checks = _BATCH_CHECKS if self.needs_batch else _CHECKS
        findings = [finding for check in checks for finding in check(evidence)]
        size = self.coupling.size if self.coupling else None
        outcome = experiment(
            self.setup, lambda: evidence.sample, findings, self.wanted, writer.note, size
        )
        outcome = folded(outcome, lambda: self._remaining(evidence, outcome))
        conclude(writer, self.setup, outcome, self.wanted)
        for name, method in () if self.needs_batch else self.program.methods.items():
            writer.describe(
                ("norms", name),
                method=method,
                norm=float(np.sqrt(totals["weight", name].squares)),
                **describe.weight_attributes(self.engine, name),
            )
        describe.list_missing_weights(writer, self.engine, "norms", self.missing_weights)
        describe.note_method(writer, self.setup, self.program)

    def _remaining(self, evidence: Evidence, outcome: Outcome) -> Collection[str] | None:
        """The codes that the repaired model still gets, on these rows and those that were named."""
        data, seed = self.setup.data, self.setup.options["seed"]
        named = (row for finding in outcome.findings for row in finding.rows.rows)
        rows = data.any_rows(np.unique([*evidence.sample.rows.index[:_AGAIN_ROWS], *named]))
        given = tuple(
            None if all(a is None for a in role) else list(role) if role[1:] else role[0]
            for role in (rows.x, rows.y, rows.sample_weight)
        )
        self.setup.progress.stage("Examining the repaired model")
        with suppress(GradscopeError), own_random_state(seed):
            draft = Draft(self.engine, outcome.cure)
            options = parse({"of": self.setup.options["of"], "seed": seed})
            result = run(Doctor, draft.model, given, {"fix": None, "budget": 0}, options)
            return {finding["code"] for finding in result.records["findings"]}
        return None
