"""`GradientLogger`: gradient statistics during `fit`."""

import numbers
import os
from typing import Any, Literal, Unpack

import keras

from gradscope.analysis.training.history import History
from gradscope.analysis.training.logbook import Logbook, Start
from gradscope.analysis.training.place import Destination
from gradscope.analysis.training.probe import Probe
from gradscope.analysis.training.stepping import own_random_state
from gradscope.base.errors import GradscopeError
from gradscope.base.options import OptionsButOutput, Patterns, Reduction, parse
from gradscope.base.public import keyword_errors, public
from gradscope.base.spec import check_reduction
from gradscope.models.dialect import Keras2Callback, batches_trained, steps_per_execution
from gradscope.models.loading.building import is_whole
from gradscope.run.setup import Setup


class GradientLogger(Keras2Callback, keras.callbacks.Callback):
    """Logs the gradient on the rows of `data`: before training, then `every` epoch or N steps.

    Training itself is not changed. The options are those of `aggregate`, such as `sample=256`.
    """

    @public
    def __init__(
        self,
        data: object,
        log_dir: str | os.PathLike[str] | None = None,
        output: str | os.PathLike[str] | None = None,
        *,
        every: int | Literal["epoch"] = "epoch",
        entries: int = 3,
        weights: Patterns = None,
        reduction: Reduction = "mean",
        **options: Unpack[OptionsButOutput],
    ) -> None:
        """Give `log_dir`, `output` or both.

        Args:
            log_dir: The folder for TensorBoard's events.
            output: The HDF5 file for the history.
            every: Log after each epoch, or after this many steps.
            entries: How many single entries of each weight to follow, chosen from `seed`.
            reduction: As in `aggregate`.
        """
        super().__init__()
        if log_dir is None and output is None:
            raise GradscopeError(
                "GradientLogger has nowhere to write.\n"
                "Give log_dir='logs' for TensorBoard, output='history.h5', or both."
            )
        if every != "epoch" and not _is_count(every, 1):
            raise GradscopeError(f"every must be 'epoch' or a number of steps, not {every!r}.")
        if not _is_count(entries, 0):
            raise GradscopeError(f"entries must be a whole number from 0 up, not {entries!r}.")
        check_reduction(reduction)
        self._data, self._every, self._entries = data, every, entries
        self._weights, self._reduction = weights, reduction
        self._log_dir = None if log_dir is None else os.path.expanduser(log_dir)
        self._options = parse({**options, "output": output})
        self._probe: Probe | None = None
        self._compiled: Any = None  # what the probe was traced for
        self._step = 0
        self._first_batch: int | None = None
        self._begin_history()

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._unrestored = batches_trained(model.optimizer)  # no callback has acted yet

    def on_train_begin(self, logs: dict[str, float] | None = None) -> None:
        if self._probe and self._probe.setup.opened.model is not self.model:
            self._begin_history()
        self._ready = False

    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._epoch, self._counted = epoch, batches_trained(self.model.optimizer)
        if not self._ready:
            # BackupAndRestore has set the optimiser's count by now, wherever it stands among the
            # callbacks. If that took it back, this logger's own file is the earlier history.
            self._restored = self._counted != self._unrestored
            if self._restored:
                self._begin_history()
            self._resumed = self._restored or epoch > 0
            self._step = max(self._step, self._counted)
            # A model without weights is left for `fit` to build, as that draws random numbers.
            if (self.model.built or is_whole(self.model)) and self.model.weights:
                self._start(epoch)
        self._epoch_start, self._first_batch = self._step, None

    def on_train_batch_begin(self, batch: int, logs: dict[str, float] | None = None) -> None:
        if self._first_batch is None:  # a restored epoch may begin in its middle
            self._first_batch = batch

    def on_train_batch_end(self, batch: int, logs: dict[str, float] | None = None) -> None:
        before = self._step
        self._advance(
            min(batch + 1, self.params.get("steps") or batch + 1) - (self._first_batch or 0)
        )
        if not self._ready:
            self._resumed = False  # it has only just got its weights
            self._start(self._epoch + 1)
        elif self._every != "epoch" and self._step // self._every > before // self._every:
            self._record(self._epoch + 1)

    def on_epoch_end(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self._advance(self._step - self._epoch_start)
        if self._every == "epoch" and self._ready:
            self._record(epoch + 1)

    def _advance(self, done: int) -> None:
        """With steps_per_execution, Keras's count moves in strides and may miss the epoch's end."""
        if (stride := steps_per_execution(self.model)) > 1:
            counted = batches_trained(self.model.optimizer) - self._counted
            done = counted if counted and abs(counted - done) < stride else done
        self._step = self._epoch_start + done

    def on_train_end(self, logs: dict[str, float] | None = None) -> None:
        self._logbook.close_events()

    def _begin_history(self) -> None:
        arguments: dict[str, object] = {
            "every": self._every,
            "entries": self._entries,
            "weights": self._weights,
            "reduction": self._reduction,
        }
        history = History(self._entries, self._options["seed"])
        place = Destination(output) if (output := self._options["output"]) else None
        self._step, self._logbook = 0, Logbook(history, self._log_dir, place, arguments)

    def _start(self, epoch: int) -> None:
        model = self.model
        # Each compile() makes a new train_function.
        compiled = model.train_function, [id(weight) for weight in model.trainable_weights]
        with keyword_errors(), own_random_state(self._options["seed"]):
            if self._probe is None or compiled != self._compiled:
                if self._probe:
                    self._probe.setup.close()
                setup = Setup(model, self._data, self._options.copy())
                self._probe = Probe(setup, self._weights, self._reduction)
                self._compiled = compiled
            if self._logbook.last_step is None:
                every = None if self._every == "epoch" else self._every
                steps = self.params.get("steps")
                start = Start(self._step, epoch, self._resumed, self._restored, every, steps)
                self._step = self._logbook.begin(self._probe, start)
            self._record(epoch)
        self._ready = True

    def _record(self, epoch: int) -> None:
        assert self._probe is not None
        if self._step != self._logbook.last_step:
            self._logbook.record(self._probe, self._step, epoch)


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least
