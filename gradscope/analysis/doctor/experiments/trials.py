"""Trials: the same batches for every draft, with a learning curve for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gradscope.analysis.doctor.experiments.budget import Budget
from gradscope.analysis.doctor.experiments.draft import Change, Draft
from gradscope.analysis.doctor.experiments.layers import redraw
from gradscope.analysis.doctor.experiments.training import Training
from gradscope.analysis.doctor.origins import Start
from gradscope.analysis.doctor.sample import Sample
from gradscope.analysis.doctor.tasks import Score
from gradscope.base.errors import GradscopeError
from gradscope.models.failures import explained
from gradscope.run.loop import one_batch
from gradscope.run.setup import Setup

JUDGED, HOLD_FROM = 256, 160  # rows
HORIZON = 20_000  # steps, within which a slow model counts as learning
_LEARNS, _LOSS_FALLS, _SLIPS, _LUCK = 0.6, 0.2, 0.1, 0.1  # of skill
_PLAIN_STEPS = 600
_LEAST_STEPS = 64  # before a model is passed, as a rate that is too high may take some to show


@dataclass
class Trial:
    changes: Sequence[Change]
    steps: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    unseen: float = 0  # the best skill on rows that it did not train on
    spoilt: int | None = None  # the step that made a weight NaN
    failure: str | None = None  # why it could not be trained
    compiled: str = ""  # its call of compile, as code, if that differs
    passed: bool = False  # so it was stopped early

    @property
    def skill(self) -> float:
        return float(np.mean([score.skill for score in self.scores[-3:]] or 0))

    @property
    def speed(self) -> float:
        """The area under its curve, over the logarithm of the steps."""
        return float(np.mean([score.skill for score in self.scores[1:-3]] or 0))

    def borne_out(self) -> "Trial":
        """With no credit for what it has only learnt by heart."""
        most = self.unseen + _LUCK
        return replace(self, scores=[s._replace(skill=min(s.skill, most)) for s in self.scores])

    @property
    def learns(self) -> bool:
        return self.passed or self.reaches(self.skill)

    def reaches(self, skill: float) -> bool:
        """A model that was good must stay so."""
        enough = _LOSS_FALLS if self.scores and self.scores[0].measure == "loss" else _LEARNS
        return bool(self.scores) and skill >= max(enough, self.scores[0].skill - _SLIPS)

    @property
    def is_steady(self) -> bool:
        """Whether it improves throughout its second half, and is at its best in the end."""
        errors = [score.error for score in self.scores]
        return len(errors) > 4 and all(np.diff(errors[-4:]) < 0) and errors[-1] <= min(errors)

    def is_on_its_way(self, goal: "Trial") -> bool:
        """Whether it still improves steadily, at a pace that will close much of the gap."""
        errors = [score.error for score in self.scores]
        if not self.is_steady:
            return False
        pace = (errors[-4] - errors[-1]) / (self.steps[-1] - self.steps[-4])
        ahead = pace * max(HORIZON - self.steps[-1], self.steps[-1])
        start = min(errors[-1], 1)  # it must first get as far as a guess
        return errors[-1] - ahead < start - (start - goal.scores[-1].error) / 4


class Trials:
    def __init__(self, setup: Setup, sample: Sample, budget: Budget, trained: bool) -> None:
        self._setup, self._sample, self.budget, self._trained = setup, sample, budget, trained
        count, size, steps = len(sample.rows), budget.size, budget.steps
        judged = min(JUDGED, max(size, steps * size // 8))
        self.held = min(judged, count // 5) if count >= HOLD_FROM else 0
        self.rows = count - self.held
        self._seen, self._unseen = np.arange(min(judged, self.rows)), np.arange(self.rows, count)
        random = np.random.default_rng(setup.options["seed"])
        # The judged rows come first, so that a short trial meets them too.
        passes = [random.permutation(self.rows) for _ in range(steps * size // self.rows)]
        order = np.concatenate([np.arange(self.rows), *passes])[: steps * size]
        self._order = order.reshape(steps, size).astype(np.int32)
        early = np.geomspace(max(2, steps / 400), steps / 2, 8 if steps > 100 else 3)
        self._marks = sorted({0, *map(round, [*early, 0.7 * steps, 0.85 * steps]), steps})
        losses = zip(setup.engine.objective.losses, sample.tasks, strict=True)
        measured = [bool(task and task.measured) for loss, task in losses if loss]
        self.by_loss = not (measured and all(measured))
        self._usual_loss: float | None = None  # of new weights
        self._done: dict[frozenset[Change], Trial] = {}
        self.skipped: list[Change] = []  # for lack of budget
        self.autopsy: tuple[Start, np.ndarray] | None = None  # of the model's own NaN, with rows

    def __len__(self) -> int:
        return len(self._done)

    def own(self, patience: int, xla: bool = True) -> Trial:
        """The user's model as it is. It passes, and stops, if it learns in `patience` steps."""
        self.budget.take()
        least = min(self.budget.steps, max(_LEAST_STEPS, self.rows // self.budget.size))

        def enough(trial: Trial) -> bool:
            return least <= trial.steps[-1] <= patience and trial.reaches(trial.scores[-1].skill)

        self._done[frozenset()] = trial = Trial(())
        # Most healthy models have passed before compiling would pay.
        self._train(trial, enough, min(patience, _PLAIN_STEPS) if xla else self.budget.steps)
        trial.passed = enough(trial)
        return trial

    def __call__(self, changes: Sequence[Change]) -> Trial | None:
        """None once the budget is spent."""
        if (key := frozenset(changes)) not in self._done:
            if not self.budget.take():
                self.skipped.append(changes[-1])
                return None
            self._done[key] = trial = Trial(changes)
            try:
                self._train(trial)
            except GradscopeError as error:
                trial.failure, trial.scores = error.message, []
        return self._done[key]

    def standing(self, changes: Sequence[Change], as_in_fit: bool = True) -> Score:
        """Of a draft that has not trained, or cannot."""
        with explained("a trial on a copy failed"):
            return self._score(self._training(changes, 0), self._seen, as_in_fit)

    def flat(self, why: str) -> Trial:
        """The user's model, where `fit` cannot take a step."""
        scores = [self.standing(())] * len(self._marks)
        self._done[frozenset()] = trial = Trial((), self._marks, scores, failure=why)
        return trial

    def _training(self, changes: Sequence[Change], xla_from: int) -> Training:
        engine = self._setup.engine
        draft = Draft(engine, changes)
        xla_from = xla_from if self.budget.xla else self.budget.steps
        return Training(engine, draft, self._sample.rows, self._order, xla_from)

    def _train(
        self, trial: Trial, enough: Callable[[Trial], bool] = lambda _: False, xla_from: int = 0
    ) -> None:
        progress, words = self._setup.progress, [change.words for change in trial.changes]
        what = words[0] if len(words) == 1 else f"{len(words)} changes" if words else "as it is"
        progress.begin(f"Training copies, {what}", self.budget.steps)
        with one_batch("a trial step", self.budget.size, False), explained("a trial step failed"):
            training = self._training(trial.changes, xla_from)
            training.begin()
            trial.compiled = training.draft.compile_line()
            try:
                for done, mark in zip([0, *self._marks], self._marks, strict=False):
                    if trial.spoilt is None and mark:
                        trial.spoilt = training.advance(done, mark)
                    self._measure(trial, training, mark)
                    progress.advance(mark - done)
                    if enough(trial):
                        break
                if trial.spoilt is not None and not trial.changes:
                    self._look_back(training, trial.spoilt)
            finally:
                training.rewind()

    def _measure(self, trial: Trial, training: Training, mark: int) -> None:
        trial.steps.append(mark)
        if trial.spoilt is not None:  # a ReLU may hide the NaN, but nothing is learnt after it
            worst = np.inf if self.by_loss else 0.0
            trial.scores.append(Score(trial.scores[0].measure, worst, 0, np.inf))
            return
        # A trained model starts from the figure that its user knows.
        trial.scores.append(self._score(training, self._seen, bool(mark) or not self._trained))
        if self.held:
            trial.unseen = max(trial.unseen, self._score(training, self._unseen).skill)

    def _look_back(self, training: Training, step: int) -> None:
        """Scoring may draw too, so it is repeated on the way to the guilty step."""
        training.rewind()
        for done, mark in zip([0, *self._marks], self._marks, strict=False):
            training.advance(done, min(mark, step))
            if mark > step:
                break
            self._measure(Trial(()), training, mark)
        if start := training.autopsy(step):
            self.autopsy = start, self._sample.rows.index[self._order[step][start.positions]]

    def _score(self, training: Training, positions: np.ndarray, as_in_fit: bool = True) -> Score:
        if self.by_loss:
            return self._loss_score(training, positions, as_in_fit)
        rows, scores = self._sample.rows.take(positions), []
        draft, predicted = training.draft, training.predicted(positions, as_in_fit)
        for n, task in ((n, task) for n, task in enumerate(self._sample.tasks) if task):
            out, real = predicted[n]
            if (weights := rows.sample_weight[n]) is not None:
                real = real * weights.reshape(*weights.shape, *[1] * (real.ndim - weights.ndim))
            scores.append(task.score(rows.y[n], out, real, draft.logits[n], n in draft.relabel))
        if len(scores) == 1:
            return scores[0]
        skill, error = (float(np.mean(values)) for values in list(zip(*scores, strict=True))[2:])
        return Score("mean skill", skill, skill, error)

    def _loss_score(self, training: Training, positions: np.ndarray, as_in_fit: bool) -> Score:
        loss = float(np.nan_to_num(training.loss(positions, as_in_fit), nan=np.inf, posinf=np.inf))
        if self._usual_loss is None:
            if self._trained:  # it may have nothing left to gain
                redraw(training.draft.names)
            self._usual_loss = training.loss(positions) if self._trained else loss
            training.rewind()
        gain = (self._usual_loss - loss) / (abs(self._usual_loss) or 1)
        gain = gain if np.isfinite(self._usual_loss) else float(np.isfinite(loss))
        return Score("loss", loss, float(np.clip(gain, 0, 1)), 1 - gain)
