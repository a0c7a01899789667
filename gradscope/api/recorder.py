"""`FlightRecorder`. Importing this imports TensorFlow."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

from gradscope.analysis.recorder import files
from gradscope.analysis.recorder.inquest import Inquest
from gradscope.analysis.recorder.intake import Intake, Logs, TrainFunction
from gradscope.analysis.recorder.numbering import Guilty
from gradscope.analysis.recorder.record import guilty_rows, numbered, record, worsened
from gradscope.analysis.recorder.watch import Alarm, Watch
from gradscope.analysis.training.stepping import own_random_state
from gradscope.api.result import Result
from gradscope.base.errors import GradscopeError
from gradscope.base.messages import with_keywords
from gradscope.base.options import File
from gradscope.base.public import public
from gradscope.data import DataOptions, open_source
from gradscope.data.streams import is_stream
from gradscope.models.dialect import Keras2Callback, batches_trained
from gradscope.models.failures import cause
from gradscope.store import Stored
from gradscope.views.kinds.failure import summary


class FlightRecorder(Keras2Callback, keras.callbacks.Callback):
    """Finds the step, the rows and the operation behind a NaN, a spike or a collapse in `fit`.

    `result` is None after a healthy run, which writes nothing. Training itself is not changed.
    """

    @public
    def __init__(
        self,
        output: File = "failure.h5",
        data: object = None,
        stop: bool = True,
        *,
        samples: bool = True,
    ) -> None:
        """Give it to `fit` among the callbacks.

        Args:
            output: The result file. The model and the batch go beside it, as .keras and .npz. If
                the name is taken, they get a number.
            data: The training data, only to give the guilty rows their numbers and names.
            stop: End training at a loss or a weight that is NaN or infinite.
            samples: Keep the guilty rows in the result, and their batch beside it.
        """
        super().__init__()
        self._output, self._data, self._stop = Path(output).expanduser().absolute(), data, stop
        if self._output.suffix.lower() in (files.MODEL, files.BATCH) or self._output.is_dir():
            raise GradscopeError(
                f"output names the result, such as 'failure.h5', and not {output}."
            )
        if not self._output.parent.is_dir():
            raise GradscopeError(f"the folder {self._output.parent} does not exist. Create it.")
        if data is not None and not is_stream(data):  # to read a dataset would move its shuffle on
            with closing(open_source(data, DataOptions(about_training=True))):
                pass
        self._samples = samples
        self.result: Result | None = None
        self._watch: Watch | None = None
        self._untold: list[str] = []  # a warning may be an error, which `_harmless` must not catch

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.result, self._watch = None, None
        self._intake: Intake | None = None
        self._results: list[Stored] = []
        self._unnumbered: dict[int, Guilty] = {}  # by their result's place
        self._begins = keras.backend.backend() == "tensorflow"
        if not self._begins:
            _warn("it records only under the TensorFlow backend, so it is off.")
        elif type(self.model.distribute_strategy).__name__ != "_DefaultDistributionStrategy":
            self._begins = False
            _warn("it cannot record under a distribution strategy, so it is off.")

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch + 1
        with self._harmless():
            if self._begins:
                self._begins, resumed = False, epoch and batches_trained(self.model.optimizer)
                self._watch = Watch(self.model, resumed)
            if self._watch:
                self._watch.reader.reset()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        # For one call only, so that nothing stays behind if `fit` is interrupted.
        if self._watch:
            self._install(partial(self._recorded, self.model.train_function))

    def on_train_end(self, logs: Logs | None = None) -> None:
        with self._harmless():
            if self._watch and (alarm := self._watch.check()):
                self._examine(self._watch, alarm)
            if self._unnumbered:
                self._number()
                self._publish()
        self._watch = self._intake = None
        self._tell()

    def _install(self, step: TrainFunction) -> None:
        object.__setattr__(self.model, "train_function", step)  # past Keras's tracking

    def _recorded(self, step: TrainFunction, iterator: tf.data.Iterator) -> Logs:
        self._install(step)
        if self._watch and not self._intake:
            with self._harmless():
                self._intake = Intake(self.model, iterator)
        if not (self._watch and self._intake and isinstance(iterator, tf.data.Iterator)):
            return step(iterator)
        watch, (batches, call) = self._watch, self._intake.draw(iterator, step)
        with self._harmless():
            logged = watch.tape.add(batches, self._epoch) if batches else None
        logs = call()
        with self._harmless():
            if self._watch and logged and (alarm := watch.after(logged, logs)):
                self._examine(watch, alarm)
        self._tell()
        return logs

    def _examine(self, watch: Watch, alarm: Alarm) -> None:
        if alarm.kind == "non-finite":  # nothing after it is worth recording
            self._watch = None
            self.model.stop_training = self.model.stop_training or self._stop
        with _apart(), Inquest(watch.tape, alarm) as inquest:
            if verdict := inquest.verdict():
                self._results.append(record(inquest, verdict, self._output, self._samples))
                if self._data is not None and (guilty := guilty_rows(inquest, verdict)):
                    self._unnumbered[len(self._results) - 1] = guilty
            elif self._results:
                self._results[-1] = worsened(self._results[-1], alarm)
        # To read a dataset or a generator would change what `fit` gets from it next.
        if self.model.stop_training or not is_stream(self._data):
            self._number()
        self._publish()
        watch.go_on(watch.tape.now())

    def _number(self) -> None:
        while self._unnumbered:
            place, guilty = self._unnumbered.popitem()
            with _apart():
                self._results[place] = numbered(self._results[place], guilty, self._data)

    def _publish(self) -> None:
        if self._results:
            self.result = Result(self._results[-1])
            self._untold = [summary(self.result), *self.result.warnings]

    def _tell(self) -> None:
        untold, self._untold = self._untold, []
        for text in untold:
            _warn(text)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a fault of its own must not cost the run
            self._watch = None
            _warn(f"it failed, and is off for the rest of this run: {cause(error)}")


@contextmanager
def _apart() -> Iterator[None]:
    """From the run's random numbers, and from its warnings."""
    with own_random_state(0), warnings.catch_warnings(action="ignore"):
        yield


def _warn(text: str) -> None:
    # With no line of source, which would be ours or Keras's.
    warnings.warn_explicit(f"FlightRecorder: {with_keywords(text)}", RuntimeWarning, "gradscope", 0)
