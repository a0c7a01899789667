"""Opening a model and its data, and the file that their result goes to."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np
import tensorflow as tf

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.base.messages import Message
from gradscope.base.options import Options, named_files
from gradscope.data import Batch, Data, DataOptions, open_source, synthetic
from gradscope.data.rows import sampled, wants_wrong
from gradscope.engine.budget import working_bytes
from gradscope.engine.program import Program
from gradscope.engine.request import Request
from gradscope.models.dialect import keras_of
from gradscope.models.forward import Feed
from gradscope.models.loading import open_model
from gradscope.run import caveats, guesses
from gradscope.run.binding import engine_for, preprocessor_of
from gradscope.run.coupling import Coupling, coupling
from gradscope.run.options import as_json, data_options, meaning, progress_of, settings, unused
from gradscope.run.predictions import Predictions
from gradscope.store import Writer
from gradscope.version import __version__

_LONG_RUN_BYTES = 8 * 2**30  # of activations: some seconds of work, which repay compiling
_MADE_UP_ROWS, _MEASURED_ROWS, _FEW_ROWS, _COUPLED_ROWS = 32, 256, 8, 64


class Setup:
    """A model, its engine and its data. With `made_up`, missing data is stood in for."""

    def __init__(
        self,
        model: Any,
        data: object,
        options: Options,
        *,
        made_up: bool = False,
        optimizer: bool = False,
        group: str | None = None,
        about_training: bool = False,
    ) -> None:
        if data is None and not made_up:
            raise GradscopeError("there is no data. Give a file, or arrays as (x, y).")
        self.given = model, data
        self.options, self.progress = options, progress_of(options)
        self._couplings: list[Coupling | None] = []  # the one, once it is known
        self._choice = choice = replace(
            data_options(options), group=group, about_training=about_training
        )
        self._source = None if data is None else open_source(data, choice)
        try:
            self.opened = open_model(
                model, code=options["code"], trust=options["trust"], optimizer=optimizer
            )
            self._announce("Tracing")
            self.engine = engine_for(self.opened, self._source, settings(options))
            signature = self.engine.signature
            self.data: Data = (
                self._source.bind(signature)
                if self._source
                else synthetic(signature, options["batch_size"] or _MADE_UP_ROWS)
            )
            self.predictions = Predictions(self.engine, self.data)
            if self._source:
                self.settle(self.data, choice, check=not made_up)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._source:
            self._source.close()

    def settle(self, data: Data, choice: DataOptions, check: bool = True) -> None:
        """What takes the model: check the orders that were guessed, and find the wrong rows."""
        if check:
            self._check_columns(data, choice)
            self.check_classes(data, wants_wrong(choice))
        if wants_wrong(choice):
            wrong = self.predictions.wrong(data, self.options["batch_size"])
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
            by_name = engine.network.settings.named is not None
            if engine.signature.labels != "unused" or by_name or needed:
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
            if preprocessor := preprocessor_of(self.opened.model):
                source.preprocess(preprocessor)
            yield source.bind(replace(self.engine.signature, labels="unused"))

    def program(
        self, request: Request, like: Feed | None = None, *, by_batch: bool = False
    ) -> Program:
        """`by_batch`: the caller copes with a loss of which a single row has no share."""
        self._announce("Tracing")
        starts = range(1, len(self.data), _MEASURED_ROWS)
        batches = chain([self.first()], (self.data.read(n, n + _MEASURED_ROWS) for n in starts))
        request = self.engine.sized(request, map(self.engine.feed, batches))
        program = self.engine.program(request, like or self.engine.feed(self.first()))
        if not by_batch and (found := self.coupling(program)):
            found.refuse_rows()
        self._announce("Compiling")
        if len(self.data) * working_bytes(program.plan) > _LONG_RUN_BYTES:
            program.compile(
                self.engine.feed(self.first(self.options["batch_size"] or program.batch_size))
            )
        return program

    def coupling(self, program: Program) -> Coupling | None:
        if not self._couplings:
            by_row = getattr(self.engine.objective, "is_by_row", True)
            rows = _FEW_ROWS if by_row else max(_FEW_ROWS, min(_COUPLED_ROWS, program.batch_size))
            feed = self.engine.feed(self.first(rows) if by_row else self.data.spread(rows))
            self._couplings.append(coupling(self.engine, program.plan, feed))
        return self._couplings[0]

    def begin_pass(self, title: str, rows: int) -> None:
        if begin := getattr(self.progress, "begin", None):  # a caller's own object may lack it
            begin(title, rows)
        elif self.progress:
            self.progress.start(rows, None, 0)

    def feeds(self, size: int) -> Iterator[Feed]:
        """One pass in this process."""
        size = self.options["batch_size"] or size
        for start in range(0, len(self.data), size):
            yield self.engine.feed(self.data.read(start, start + size))

    def _announce(self, stage: str) -> None:
        # A caller's own progress object need not have this method.
        if announce := getattr(self.progress, "stage", None):
            announce(stage)

    def first(self, rows: int = 1) -> Batch:
        return self.data.read(0, rows)

    def writer(
        self,
        command: str,
        arguments: dict[str, Any],
        *,
        resumable: bool = False,
        protect: Collection[Path] = (),
        rows: int | None = None,
    ) -> Writer:
        """A writer for `options.output`, whose attributes are enough to repeat the run."""
        options = self.options
        described = as_json({**arguments, **meaning(options)})
        model, data = (str(part) if isinstance(part, str | Path) else None for part in self.given)
        model_hash = self.opened.digest or (self._weights_hash() if options["output"] else None)
        attrs = {
            "command": command,
            "options": described,
            "objective": self.engine.objective.description,
            "model": model,
            "model_hash": model_hash,
            "data": data,
            "classes": self.data.class_names,
            "versions": {
                "gradscope": __version__,
                "tensorflow": tf.__version__,
                "keras": keras_of(self.opened.model).__version__,
                "numpy": np.__version__,
                "h5py": h5py.__version__,
            },
        }
        read = [path for path in named_files(options) if path.is_file()]
        identity = None
        if resumable and options["output"] is not None:
            identity = {"command": command, **self.identity(protect), "options": described}
        writer = Writer(
            options["output"],
            rows=rows or len(self.data),
            attrs={name: value for name, value in attrs.items() if value is not None},
            protect=[*self.opened.files, *self.data.files, *protect, *read],
            force=options["force"],
            samples=options["samples"],
            resume=identity,
            resuming=options["resume"],
        )
        for text in unused(options, command, not self.opened.files, self._source is not None):
            writer.warn(text)
        return writer

    def identity(self, files: Collection[Path]) -> dict[str, Any]:
        """What must be the same wherever and whenever rows of one result are computed."""
        found = {path: path.stat() for path in files if path.is_file()}
        return {
            "model": self.opened.digest or self._weights_hash(),
            "data": self.data.fingerprint(),
            "version of gradscope": __version__,
            **{f"file {path}": [s.st_size, s.st_mtime_ns] for path, s in found.items()},
        }

    def add_remarks(self, writer: Writer) -> None:
        """Pass on what the loader, the reader and the engine have to say."""
        for text in [*self.opened.notes, *self.data.notes, *caveats.notes(self.engine)]:
            writer.note(text)
        for text in [*self.data.warnings, *caveats.warnings(self.engine)]:
            writer.warn(text)

    def _weights_hash(self) -> str:
        digest = hashlib.sha256()
        for name, weight in self.engine.names.weights.items():
            digest.update(name.encode(errors="replace") + np.asarray(weight.variable).tobytes())
        return digest.hexdigest()
