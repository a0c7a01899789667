"""From a path or a live model to a built, compiled model with its saved weights."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.models.failures import Failed
from gradscope.models.loading import compiling, memory
from gradscope.models.loading.arguments import Argument, records_only_defaults
from gradscope.models.loading.building import (
    build,
    has_graph,
    is_whole,
    needs_data,
    zeros_like_input,
)
from gradscope.models.loading.effects import Effects
from gradscope.models.loading.formats import SaveFormat
from gradscope.models.loading.libraries import (
    fresh_names,
    has_keras2,
    is_traced,
    keras2_install,
    keras_library,
    library_of,
)
from gradscope.models.loading.origin import STEP, Origin, Use, origin_of
from gradscope.models.loading.pairs import architecture_for
from gradscope.models.loading.reviving import Reviver
from gradscope.models.loading.saved import Saved, read_saved, with_architecture
from gradscope.models.loading.trust import check_config, check_graph
from gradscope.models.loading.user_code import Code, parse_code
from gradscope.models.loading.versions import masking_as_saved, refuse_keras1
from gradscope.models.loading.weights import load_weights
from gradscope.models.runtime import import_tensorflow

_STATE_THE_MODEL = Message(
    "Name a function that returns the model as it was trained: {--code FILE.py:Name}"
)


@dataclass
class Opened:
    """A model and where it came from. Until `finish`, any field may still change."""

    model: Any = None
    files: tuple[Path, ...] = ()
    notes: list[str] = field(default_factory=list)
    loss_problem: str | None = None
    optimizer_problem: str | None = None
    _pending: Callable[[Any], None] | None = None
    _weighing: Callable[[object], None] | None = None

    @cached_property
    def digest(self) -> str | None:
        """The SHA-256 of the model's and the code's files, end to end."""
        digest = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest() if self.files else None

    def finish(self, example: object) -> None:
        """Build a model that is waiting for data, on a row or two of x (None if there is none)."""
        if self._pending:
            self._pending(example)
            self._pending = None
        if self._weighing:
            self._weighing(example)
            self._weighing = None


def open_model(
    model: Any, *, code: str | None = None, trust: bool = False, optimizer: bool = False
) -> Opened:
    """Open a saved or live model. `optimizer` also restores its optimiser and that one's state."""
    if not isinstance(model, str | os.PathLike):
        return _open_live(model, optimizer)
    code_path, name = parse_code(code) if code else (None, None)
    saved = read_saved(model)
    if code_path and code_path.suffix.lower() == ".json":
        if saved.format.whole:
            raise GradscopeError.of(
                "{} is a whole model. Leave out {--code {}}", saved.path, code_path
            )
        saved, code_path = with_architecture(read_saved(saved.path), code_path), None
    elif not (name or saved.format.whole or saved.architecture):
        if not (architecture := architecture_for(saved.path)):
            raise GradscopeError(
                f"{saved.path} holds weights, but not the model that they belong to.\n"
                + Message("Name its class, or a function that returns it: {--code FILE.py:Name}")
            )
        saved = with_architecture(saved, architecture)
    if not name and saved.format is SaveFormat.EXPORT:
        return _open_export(saved, trust)
    if not name:
        refuse_keras1(saved)
        if not trust:
            check_config(saved.path, saved.config)
        memory.check_inputs(saved)
    loader = _Loader(saved, code_path, name, trust, optimizer)
    loader.in_either_keras(loader.start)
    if loader.unsaved:
        loader.opened._weighing = loader.weigh_unsaved
    return loader.opened


def _open_export(saved: Saved, trust: bool) -> Opened:
    import_tensorflow()
    from gradscope.models.loading.exported import Exported

    if not trust:
        check_graph(saved.path)
    note = "An exported model runs as it was served, and keeps no layers, loss or training mode."
    return Opened(Exported(saved.path), tuple(saved.files), [note], None, compiling.NO_OPTIMIZER)


def _open_live(model: Any, optimizer: bool) -> Opened:
    library = library_of(model)
    if library is None:
        raise GradscopeError(
            f"the model must be a Keras model or a path, not a {type(model).__name__}.\n"
            "Wrap a single layer in keras.Sequential; create a model class before passing it."
        )
    import_tensorflow()
    opened = Opened(model)
    if optimizer and getattr(model, "optimizer", None) is None:
        opened.optimizer_problem = compiling.NO_OPTIMIZER

    def call(example: object) -> None:
        if example is None:
            raise needs_data()
        build(lambda: model, example, library, None)
        opened.notes.append("The model was not built yet, so its weights are freshly initialised.")

    if not has_graph(model) and not (model.built and model.weights) and not is_whole(model):
        opened._pending = call
    return opened


class _Loader:
    """Opens one file in two steps: all that needs no data, then the rest."""

    def __init__(
        self, saved: Saved, code_path: Path | None, name: str | None, trust: bool, optimizer: bool
    ) -> None:
        self.saved = saved
        self.code_path = code_path
        self.name = name
        self.trust = trust
        self.wants_optimizer = optimizer
        self.opened = Opened()
        if saved.architecture and not name:
            self.opened.notes.append(
                f"The layers are from {saved.architecture.name}, and the weights from "
                f"{saved.path.name}."
            )
        self.unsaved: list[Argument] = []  # of the model's classes
        self.first_error: GradscopeError | None = None
        self.versions = [saved.version]
        if name:  # the code decides, and either Keras reads much of what the other wrote
            both = [2, 3] if saved.version == 2 else [3, 2]
            self.versions = both if has_keras2() else [3]

    def in_either_keras(self, step: Callable[[], None]) -> None:
        """Take a step in the likelier Keras; if it fails in both, that one's error counts."""

        def attempt() -> None:
            library = keras_library(self.versions[0])
            with (
                masking_as_saved(self.saved, library, self.opened.notes),
                memory.weights_within_memory(self.saved, library, by_code=bool(self.name)),
            ):
                step()

        try:
            attempt()
        except GradscopeError as error:
            self.first_error = self.first_error or error
            if len(self.versions) > 1:
                self.versions.pop(0)
                with contextlib.suppress(GradscopeError):
                    return attempt()
            if self.saved.version == 2 and not has_keras2() and self.name:
                hint = f"If the code was written for Keras 2: {keras2_install()}"
                raise GradscopeError(error.message + f"\n{hint}") from error
            raise self.first_error from self.first_error.__cause__

    def start(self) -> None:
        library = keras_library(self.versions[0])
        with fresh_names(library):
            code = Code(self.code_path, library) if self.code_path else None
            self.reviver = Reviver(self.saved, library, code, self.trust)
            model = self.opened.model = self._create()
        memory.check_outputs(self.saved, model)
        self.unsaved = [] if self.name else self.reviver.watch.take()
        self._record_files()
        self.opened._pending = None
        if self.saved.format is SaveFormat.SAVED_MODEL and not self.name:
            self._note_traced_layers(model)
            return self._compile(model)
        if has_graph(model):
            return self._load(model)
        if not self.name and model.weights:  # a subclass that Keras may have managed to build
            with contextlib.suppress(GradscopeError):
                return self._load(model)
        self.opened._pending = lambda example: self.in_either_keras(partial(self._finish, example))

    def _create(self) -> Any:
        code, config = self.reviver.code, self.saved.config
        if code and self.name:
            # The defaults that count are the code's: they may have been edited to the true values.
            stale = self.saved.version == 3 and records_only_defaults(
                code.namespace.get(self.name), code.library
            )
            return code.create(self.name, {} if stale else self._saved_arguments(self.name))
        name = config["class_name"].rpartition(">")[2]
        try:
            model = self.reviver.model()
        except GradscopeError:
            # Keras passes `name` and `trainable` to a subclass whose __init__ may not take them.
            # A SavedModel gets its weights from Keras's loader alone.
            if code and name in code.objects() and self.saved.format is not SaveFormat.SAVED_MODEL:
                watching = self.reviver.watch.over(config, code.objects())
                with contextlib.suppress(GradscopeError), watching:
                    return code.create(name, self._saved_arguments(name))
            raise
        if library_of(model) is None:
            raise GradscopeError(f"{self.saved.path} holds a {name!r}, which is not a model.")
        return model

    def _saved_arguments(self, name: str) -> dict[str, Any]:
        """What Keras recorded of the call to a class's __init__."""
        config = self.saved.config
        if config.get("class_name", "").rpartition(">")[2] != name:
            return {}
        failure, fix = f"the saved arguments of {name} failed", "Name a function that returns it."
        with self.reviver.reviving(config.get("config") or {}, failure, fix) as arguments:
            revive = self.reviver.library.saving.deserialize_keras_object
            return arguments if self.reviver.is_legacy else revive(arguments)

    def _finish(self, example: object) -> None:
        if self.reviver.library is not keras_library(self.versions[0]):
            self.start()
        if not self.opened._pending:
            return
        model = self.opened.model
        if example is None:
            example = zeros_like_input(self.saved.config)
        if example is not None and not is_whole(model):
            model = build(self._create, example, self.reviver.library, self.reviver.code)
        elif not all(layer.built for layer in model._flatten_layers(include_self=False)):
            raise needs_data()
        model.built = True
        self.opened.model = model
        self._record_files()
        self._load(model)

    def _record_files(self) -> None:
        code = self.reviver.code
        self.opened.files = (*self.saved.files, *(code.files if code else ()))

    def _note_traced_layers(self, model: Any) -> None:
        if traced := [x.name for x in model._flatten_layers() if is_traced(x)]:
            self.opened.notes.append(
                f"{listing(traced)} ran from the saved graph, so layers inside cannot be reached. "
                + Message("Give the classes with {--code=} to reach them.")
            )

    def _load(self, model: Any) -> None:
        try:
            load_weights(model, self.saved)
        except GradscopeError as error:
            if not self.unsaved:
                raise
            seen = error.seen if isinstance(error, Failed) else error.message
            lost = f"\nThe file does not hold {listing(self.unsaved)}. "
            raise Doubt(seen + lost + _STATE_THE_MODEL) from error
        self._compile(model)

    def weigh_unsaved(self, example: object) -> None:
        """Note which runs each unsaved argument of the finished model would decide."""
        model, library, watch = self.opened.model, self.reviver.library, self.reviver.watch
        if example is None:
            example = zeros_like_input(self.saved.config)

        def rebuild(instead: dict[Argument, object]) -> Any:
            watch.instead = instead
            with (
                masking_as_saved(self.saved, library, []),
                memory.weights_within_memory(self.saved, library),
                fresh_names(library),
            ):
                if has_graph(model) or is_whole(model) or example is None:
                    return self._create()
                return build(self._create, example, library, self.reviver.code)

        effects, origin = Effects(model, rebuild, example), origin_of(model)
        uses = {argument: effects.of(argument) for argument in self.unsaved}
        for use in Use:
            if lost := [argument for argument in uses if use in uses[argument]]:
                origin.doubts[use] = (
                    f"{self.saved.architecture or self.saved.path} does not hold {listing(lost)}, "
                    f"and the weights do not settle that.\n"
                    + _STATE_THE_MODEL
                    + ". If training used the defaults, Name may be the model's class."
                )
        if self.wants_optimizer and (doubt := origin.doubt_on(*STEP)):
            self.opened.optimizer_problem = doubt

    def _compile(self, model: Any) -> None:
        opened, origin = self.opened, Origin(self.reviver.code)
        origin.attach(model)
        loss, optimizer = {}, None
        own_optimizer = getattr(model, "optimizer", None) if self.name else None
        own_loss = self.name and getattr(model, "loss", None)  # the code may have compiled it
        self.reviver.watch.take()
        try:
            if self.wants_optimizer:
                optimizer = compiling.saved_optimizer(self.reviver)
        except GradscopeError as error:
            if not (own_optimizer and isinstance(error, Doubt)):
                opened.optimizer_problem = error.message
        self.reviver.watch.take()
        try:
            loss = compiling.saved_loss(self.reviver)
            doubts = compiling.loss_doubts(self.reviver)
            if doubts and own_loss:
                loss = {}
            elif loss:
                compiling.compile_model(model, loss, optimizer or own_optimizer)
                origin.doubts |= doubts
        except GradscopeError as error:
            loss = {}
            if not own_loss:
                opened.loss_problem = error.message
        if optimizer and not loss and not own_optimizer:
            compiling.compile_model(model, {}, optimizer)
        if self.wants_optimizer and not opened.optimizer_problem:
            self._restore_optimizer(model, has_one=bool(optimizer or own_optimizer))

    def _restore_optimizer(self, model: Any, has_one: bool) -> None:
        try:
            if not has_one:
                raise GradscopeError(compiling.NO_OPTIMIZER)
            if not compiling.restore_optimizer(model, self.saved):
                self.opened.notes.append("The file holds no optimiser state, so it starts afresh.")
        except GradscopeError as error:
            self.opened.optimizer_problem = error.message
