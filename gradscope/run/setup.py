"""Opening a model and its data, and checking them against each other."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Model, Options
from gradscope.base.progress import reporter
from gradscope.data import Batch, Data, DataOptions, open_source, synthetic
from gradscope.data.rows import sampled, wants_wrong
from gradscope.engine.budget import working_bytes
from gradscope.engine.program import Program
from gradscope.engine.request import Request
from gradscope.engine.rows.mapping import FEW_ROWS
from gradscope.models.failures import OutOfMemory
from gradscope.models.forward import Feed
from gradscope.models.loading import open_model
from gradscope.run import guesses
from gradscope.run.binding import engine_for, preprocessor_of
from gradscope.run.coupling import Coupling, coupling
from gradscope.run.loop import Rows
from gradscope.run.options import data_options, settings
from gradscope.run.predictions import Predictions
from gradscope.run.programs import sized
from gradscope.run.staleness import stale_statistics

_LONG_RUN_BYTES = 8 * 2**30  # of activations: some seconds of work, which repay compiling
_MADE_UP_ROWS, _FEW_ROWS, _COUPLED_ROWS = 32, 8, 64


class Setup(ExitStack):
    """A model, its engine and its data. With `made_up`, missing data is stood in for.

    With `any_labels`, labels are read as they are, though the loss cannot take them.
    """

    def __init__(
        self,
        model: Model,
        data: object,
        options: Options,
        *,
        made_up: bool = False,
        optimizer: bool = False,
        group: str | None = None,
        about_training: bool = False,
        any_labels: bool = False,
    ) -> None:
        super().__init__()
        if data is None and not made_up:
            raise GradscopeError("there is no data. Give a file, or arrays as (x, y).")
        self.given = model, data
        self.options, self.progress = options, reporter(options["progress"])
        self._couplings: list[Coupling | None] = []  # the one, once it is known
        self._choice = choice = replace(
            data_options(options), group=group, about_training=about_training
        )
        source = None if data is None else open_source(data, choice)
        if source:
            self.callback(source.close)
        try:
            self.opened = open_model(
                model, code=options["code"], trust=options["trust"], optimizer=optimizer
            )
            self.progress.stage("Tracing the model")
            self.engine = engine_for(self.opened, source, settings(options))
            signature = self.engine.signature.unchecked() if any_labels else self.engine.signature
            self.data: Data = (
                source.bind(signature)
                if source
                else synthetic(signature, options["batch_size"] or _MADE_UP_ROWS)
            )
            self.predictions = Predictions(self.engine, self.data)
            checked = not (made_up or any_labels)
            if source:
                self.settle(self.data, choice, check=checked)
            self.stale = stale_statistics(self.engine, self.data) if checked else None
            self.data.log.warn(self.stale.warning if self.stale else None)
        except BaseException:
            self.close()
            raise

    def settle(self, data: Data, choice: DataOptions, check: bool = True) -> None:
        """What takes the model: check the orders that were guessed, and find the wrong rows."""
        if check:
            self._check_columns(data, choice)
            self.check_classes(data, wants_wrong(choice))
        if wants_wrong(choice):
            wrong = self.predictions.wrong(data, self.options["batch_size"], self.progress)
            data.log.note(f"{len(wrong):,} of {len(data):,} rows are misclassified")
            data.index = sampled(wrong, choice)

    def _check_columns(self, data: Data, choice: DataOptions) -> None:
        engine, more = self.engine, data
        cut_short = choice.slice is not None and data.total < guesses.COLUMN_ROWS
        with ExitStack() as stack:
            if data is self.data and cut_short and any(guesses.statistics(engine, data)):
                with suppress(GradscopeError):  # a bad line stops only a run that has chosen it
                    more = stack.enter_context(self.all_data(guesses.COLUMN_ROWS))
            guesses.check_columns(engine, more)

    def check_classes(self, data: Data, needed: bool = False) -> None:
        """At the model's present weights. Names that no number rests on are only dropped."""
        engine = self.engine
        try:
            guesses.check_classes(engine, data)
        except Doubt:
            if engine.signature.labels != "unused" or engine.objective.by_name or needed:
                raise
            data.forget_classes()
            data.log.note(
                Message(
                    "Classes go by number, as their order in the model is in doubt. Name them with "
                    "{--classes=}."
                )
            )

    @contextmanager
    def all_data(self, most: int | None = None) -> Iterator[Data]:
        """The inputs of DATA from its first row on, whichever rows were chosen."""
        whole = replace(self._choice, slice=slice(most), sample=None, rows=None)
        with closing(open_source(self.given[1], whole)) as source:
            source.preprocess(preprocessor_of(self.opened.model, self.engine.network.settings))
            yield source.bind(replace(self.engine.signature, labels="unused"))

    def program(
        self,
        request: Request,
        like: Feed | None = None,
        *,
        by_batch: bool = False,
        repeats: int = 1,
    ) -> Program:
        """`by_batch`: the caller copes with a loss of which a single row has no share.

        `repeats`: how often it will run each row.
        """
        self.progress.stage("Tracing the gradient")
        request = sized(self.engine, request, self.like(), self.feeds())
        program = self.engine.program(request, like or self.like())
        if not by_batch and (found := self.coupling(program)):
            found.refuse_rows()
        self.progress.stage("Preparing for many rows")
        program.expect(rows := len(self.data) * repeats)
        if rows > FEW_ROWS and rows * working_bytes(program.plan) > _LONG_RUN_BYTES:
            self.progress.stage("Compiling")
            with suppress(OutOfMemory):  # the loop will find a size that fits the plain graph
                size = self.options["batch_size"] or program.batch_size
                program.compile(self.engine.feed(self.first(size)))
        self.progress.stage("Computing the first row")
        return program

    def coupling(self, program: Program) -> Coupling | None:
        if not self._couplings:
            self.progress.stage("Checking that the rows do not mix")
            by_row = self.engine.objective.is_by_row
            rows = _FEW_ROWS if by_row else max(_FEW_ROWS, min(_COUPLED_ROWS, program.batch_size))
            feed = self.engine.feed(self.first(rows) if by_row else self.data.spread(rows))
            self._couplings.append(coupling(self.engine, program.plan, feed))
        return self._couplings[0]

    def first(self, rows: int = 1) -> Batch:
        return self.data.read(0, rows)

    def like(self) -> Feed:
        """One row, for tracing."""
        return self.engine.feed(self.first())

    def whole(self) -> Feed:
        """All the rows as one batch."""
        return self.engine.feed(self.first(len(self.data)))

    def feeds(self) -> Rows[Feed]:
        return Rows(len(self.data), lambda a, b: self.engine.feed(self.data.read(a, b)), ahead=True)
