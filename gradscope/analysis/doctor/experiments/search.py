"""Finding the most specific change that works, or else the fewest that work together."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from gradscope.analysis.doctor.experiments.draft import Change, Ground
from gradscope.analysis.doctor.experiments.trials import Trial, Trials

Choice = Sequence[Change]  # alternatives, such as several rates
Merit = Callable[[Trial], float]

GAIN = 0.15  # of skill, below which a difference may be luck
_SOONER = 0.25  # of speed, which is a few times fewer steps
MOST_OF_IT = 0.8  # of the best gain that was seen
SOMETHING = 0.2  # of skill: a model that has so much is worth only a first look
TUNING = ("learning-rate", "optimizer")
_SCALES = ("unscaled-labels", "unscaled-input")


class Search:
    """`choices` come in the order of how much each explains."""

    def __init__(self, trials: Trials, choices: Sequence[Choice]) -> None:
        self._trials, self._choices = trials, sorted(choices, key=_rank)

    def better(self, start: Trial) -> Trial:
        """`start` itself, if nothing takes it further."""
        return self._improved(start, attrgetter("skill"), GAIN, start.is_steady)

    def faster(self, start: Trial) -> Trial:
        def merit(trial: Trial) -> float:
            return trial.speed if trial.skill > start.skill - GAIN / 3 else 0

        return self._improved(start, merit, _SOONER, True)

    def _improved(self, start: Trial, claimed: Merit, least: float, is_calm: bool) -> Trial:
        """`least` is the gain that counts. A model that `is_calm` needs no lower rate."""

        def merit(trial: Trial) -> float:
            added = (change for change in trial.changes if change not in start.changes)
            is_mild = any(change.ground is Ground.MILD for change in added)
            return claimed(trial.borne_out() if is_mild and self._trials.held else trial)

        is_tuned = any(change.code in TUNING for change in start.changes)
        choices: list[Choice] = [
            kept
            for choice in self._choices
            if not {*choice} & {*start.changes} and not (is_tuned and _tunes(choice))
            if (kept := [change for change in choice if not (is_calm and change.calms)])
        ]
        if merit(start) > 1 - least or not choices:
            return start
        # All at once shows what can be had, and spares a healthy model the rest.
        everything = self._everything(start, choices, merit)
        best, tried = max(start, everything, key=merit), []
        if merit(best) < merit(start) + least and start.skill >= SOMETHING:
            choices = [choice for choice in choices if choice[0].ground is Ground.ODD]

        def will_do(trial: Trial) -> bool:
            gain = merit(trial) - merit(start)
            return gain >= max(least, MOST_OF_IT * (merit(best) - merit(start)))

        # Some budget is kept for taking changes out of `everything` again.
        spare = min(len(everything.changes), self._trials.budget.trials // 3) * will_do(everything)
        for choice in choices:
            # Where the model learns, one mild change is seldom the whole gain.
            if start.learns and choice[0].ground is Ground.MILD and not _tunes(choice):
                continue
            if self._trials.budget.trials <= spare and will_do(everything):
                self._trials.skipped.append(choice[0])
                continue
            tried.append(trial := self._best(start.changes, choice, merit, will_do) or start)
            best = max(best, trial, key=merit)
            if will_do(trial) and (will_do(everything) or trial.learns):
                break
        if found := next(filter(will_do, tried), None):
            return found
        return self._pruned(start, everything, merit, will_do) if will_do(everything) else start

    def _everything(self, start: Trial, choices: Sequence[Choice], merit: Merit) -> Trial:
        changes = [*start.changes, *(choice[0] for choice in choices if not _tunes(choice))]
        tuning = [choice for choice in choices if _tunes(choice)]
        # The model's own optimiser is a candidate too, since its rate is on no list.
        last = max(tuning, key=lambda choice: choice[0].code == "optimizer", default=[])[:2]
        is_adam = not last or last[0].code != "optimizer"
        sets = [changes] if is_adam and changes != list(start.changes) else []
        found = start
        for chosen in [*sets, *([*changes, change] for change in last)][:2]:
            found = max(found, self._trials(chosen) or start, key=merit)
            if merit(found) > 1 - GAIN / 3:
                break
        return found

    def _best(
        self, base: Sequence[Change], choice: Choice, merit: Merit, will_do: Callable[[Trial], bool]
    ) -> Trial | None:
        """The first alternative that will do, or else the best."""
        found = []
        for change in choice:
            if trial := self._trials([*base, change]):
                found.append(trial)
                if will_do(trial) and trial.learns:
                    break
        return max(found, key=merit, default=None)

    def _pruned(
        self, start: Trial, found: Trial, merit: Merit, will_do: Callable[[Trial], bool]
    ) -> Trial:
        """Take out each change that is not needed, the least specific first."""
        for change in [change for change in found.changes if change not in start.changes][::-1]:
            others = [other for other in found.changes if other is not change]
            if (trial := self._trials(others)) and will_do(trial):
                found = trial
        return found


def _tunes(choice: Choice) -> bool:
    return choice[0].code in TUNING


def _rank(choice: Choice) -> tuple[bool, bool]:
    """What is odd comes first. Tidying a scale that is nearly right explains least of all."""
    is_odd = choice[0].ground is Ground.ODD
    return not is_odd, not is_odd and choice[0].code in _SCALES
