"""The choice of inputs, labels and weights among the columns of a table."""

import fnmatch
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gradscope.data import keys
from gradscope.data.arrays import Array, Field, Group
from gradscope.data.contents import Contents, Inputs
from gradscope.data.log import Log
from gradscope.data.matching import Selection, named
from gradscope.errors import GradscopeError, listing
from gradscope.spec import Input, Output

INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|index", re.IGNORECASE)
_ID = re.compile(r"(?i:(^|[\W_])(id|idx|key|no|nr|row|rownum(ber)?))$|[a-z](Id|ID)$")
_ID_ROWS = 32
Choice = dict[str, list[int]]  # the columns for each name; "" when the user gave none


class Columns(Contents, ABC):
    """A table. Without --x, the inputs are the columns that have no other use."""

    names: list[str]
    kinds: list[str]  # "number", "text" or "empty"
    has_header = True

    @abstractmethod
    def array(self, columns: list[int], shape: tuple[int, ...], dtype: str, log: Log) -> Array:
        """The columns as rows of this shape: float32, float64 or, for text, object."""

    def prepare(self, every_row: bool, log: Log) -> None:
        """Called before any array is made. Without `every_row`, the slice's rows are enough."""

    def own_names(self) -> Field | None:
        """Of the rows, where the table has them beside its columns."""
        return None

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        options, labelled = self.options, [spec for spec in outputs if spec.loss]
        if options.split:
            raise GradscopeError(f"{self.name} is one table, with no splits. Use --slice instead.")
        y_files = [item for item in options.y if self._is_file(item)]
        weight = options.sample_weight
        weight_file = weight is not None and self._is_file(weight)
        x = self._given(options.x)
        taken = [column for columns in x.values() for column in columns]
        ids = self._find(options.id)[:1] if options.id else []
        if set(ids) & set(taken):
            x = {name: [column for column in own if column not in ids] for name, own in x.items()}
            log.note(f"{self._label(ids)}: names the rows, so it is no input")
        taken += ids
        y = self._given([item for item in options.y if item not in y_files])
        if not options.y:
            y = self._usual_labels(labelled, taken, log)
        weights = self._spelled(keys.WEIGHTS, taken)
        if weight is not None:
            weights = [] if weight_file else self._find(weight)
        label_columns = [column for columns in y.values() for column in columns]
        groups = self._find(options.group)[:1] if options.group else []
        taken = [*label_columns, *weights, *ids]
        if groups and not x:
            with suppress(GradscopeError):  # the groups are a feature only if the model needs them
                x = self._usual_inputs(inputs, taken + groups, log)
        x = x or self._usual_inputs(inputs, taken, log)

        # Class numbers depend on all the names, and a file beside must match in length.
        text_labels = any(self.kinds[column] == "text" for column in label_columns)
        counted = text_labels or options.class_weight == "balanced"
        self.prepare(bool(labelled) and (counted or bool(y_files) or weight_file), log)
        names, grouped = (
            Field(self._label(own), self.array(own, (), "object", log)) if own else None
            for own in (ids, groups)
        )
        fields = self._inputs(x, inputs, log)
        selection = Selection(fields, names=names or self.own_names(), groups=grouped)
        if not labelled:
            return selection
        if weights:
            log.note(f"sample weights: {self._label(weights)}")
        labels = self.assign(y_files, outputs, "--y", self.field) or self._labels(y, labelled, log)
        return replace(
            selection,
            y=labels,
            weights=self._field(weights, log) if weights else self.given_weights(),
            no_labels=f"no column of {self.name} is marked as the labels.\n{self._offer('--y')}",
        )

    def _offer(self, option: str) -> str:
        ends = self.names if len(self.names) < 13 else [*self.names[:6], "...", *self.names[-5:]]
        shown = listing((name or "(unnamed)" for name in ends), most=12)
        return f"Its columns are: {shown}. Choose with {option} COLUMN."

    def _label(self, columns: list[int]) -> str:
        shown = listing((repr(self.names[column]) for column in columns), most=4)
        return f"column{'s' if len(columns) > 1 else ''} {shown} of {self.name}"

    def _named(self, columns: list[int]) -> tuple[str, ...] | None:
        return tuple(self.names[column] for column in columns) if self.has_header else None

    def _is_file(self, item: str) -> bool:
        return item not in self.names and item.lower().endswith(".npy")

    def _find(self, key: str) -> list[int]:
        """Columns by name, by a list such as a,b or by a pattern such as pixel*."""
        for fold in (str, keys.plain):
            found = [i for i, name in enumerate(self.names) if name and fold(name) == fold(key)]
            if len(found) > 1:
                raise GradscopeError(f"{self.name} has several columns named '{key}'. Rename them.")
            if found:
                return found
        if "," in key:
            return [column for part in key.split(",") for column in self._find(part.strip())]
        names = [name.casefold() for name in self.names]
        found = [i for i, name in enumerate(names) if fnmatch.fnmatchcase(name, key.casefold())]
        if not found:
            raise GradscopeError(f"{self.name} has no column '{key}'.\n{self._offer('--x or --y')}")
        return found

    def _given(self, items: Sequence[str]) -> Choice:
        choice: Choice = {}
        for item in items:
            name, _, key = ("", "", item) if item in self.names else item.rpartition("=")
            choice.setdefault(name, []).extend(self._find(key))
        return choice

    def _spelled(self, names: Sequence[str], taken: Sequence[int]) -> list[int]:
        forms = {keys.plain(name) for name in names}
        return [i for i, n in enumerate(self.names) if keys.plain(n) in forms and i not in taken]

    def _usual_labels(self, outputs: Sequence[Output], taken: list[int], log: Log) -> Choice:
        choice = {spec.name: self._spelled([spec.name], taken) for spec in outputs}
        if not (choice and all(choice.values())):
            found = self._spelled(("y", *keys.LABELS), taken)
            if len(found) > 1:
                raise GradscopeError(
                    f"{self._label(found)} could each be the labels.\n{self._offer('--y')}"
                )
            choice = {"": found} if found else {}
        for columns in choice.values():
            log.note(f"labels: {self._label(columns)}")
        return choice

    def _usual_inputs(self, inputs: Inputs, taken: list[int], log: Log) -> Choice:
        choice = {spec.name: self._spelled([spec.name], taken) for spec in inputs or ()}
        spec = inputs[0] if inputs else Input("input")
        size = _size(spec)
        if choice and all(choice.values()) and (len(choice) > 1 or size == 1):
            return choice
        unmatched = [spec for spec in inputs or () if not choice[spec.name]]
        if len(choice) > 1 and len(unmatched) == 1:  # the numbers, beside some columns of text
            taken = [*taken, *(column for columns in choice.values() for column in columns)]
            return choice | {unmatched[0].name: self._usual_inputs(unmatched, taken, log)[""]}
        if len(choice) > 1:
            raise GradscopeError(
                f"cannot tell which columns of {self.name} feed the inputs {listing(choice)}.\n"
                + self._offer("--x").replace("--x COLUMN", "--x INPUT=COLUMN,COLUMN")
            )
        free = [i for i in range(len(self.names)) if i not in taken]
        kind = "text" if spec.dtype == "string" else "number"
        columns = [
            i
            for i in free
            if not INDEX.fullmatch(self.names[i])
            and (self.kinds[i] == kind or (self.kinds[i], kind) == ("empty", "number"))
        ]
        if size is not None and len(columns) > size:
            columns = [
                i for i in columns if self.names[i].casefold() != "id" and self.kinds[i] != "empty"
            ]
        left = sorted(set(free) - set(columns))
        if not columns or size not in (None, len(columns)):
            unused = f" (leaving out {listing(repr(self.names[i]) for i in left)})" if left else ""
            raise GradscopeError(
                f"the model's input '{spec.name}' takes {size or 'some'} value(s) a row, but "
                f"{self.name} has {len(columns)} column(s) of {kind}s{unused}.\n"
                + self._offer("--y COLUMN for the labels, or --x")
            )
        if left:
            log.note(f"{self._label(left)}: left out, as an index or as holding no {kind}s")
        log.note(f"inputs: {self._label(columns)}")
        if kind == "number" and (ids := self._like_ids(columns)):
            log.warn(
                f"{self._label(ids)}: taken as an input, but it looks like a row id. "
                "Give it as --id, or confirm it with --x."
            )
        return {"": columns}

    def _like_ids(self, columns: list[int]) -> list[int]:
        """Named `id`; or in the first rows, counting up, or named like an id and never repeated."""
        array = self.array(columns, (len(columns),), "float64", Log())
        try:
            values = array.take(np.arange(min(array.shape[0], _ID_ROWS)))
        except GradscopeError:  # it is raised when a chosen row is read
            values = np.full((1, len(columns)), np.nan)
        with np.errstate(invalid="ignore"):
            distinct = (values % 1 == 0).all(0) & np.diff(np.sort(values, 0), axis=0).all(0)
            counting = (np.diff(values, axis=0) == 1).all(0) & (len(values) > 4)
        return [
            column
            for column, unique, counts in zip(columns, distinct, counting, strict=True)
            if self.names[column].casefold() == "id"
            or (unique and (counts or _ID.search(self.names[column])))
        ]

    def _inputs(self, x: Choice, inputs: Inputs, log: Log) -> Group:
        specs = {spec.name: spec for spec in inputs or ()}
        if list(x) == [""] and len(x[""]) == len(specs) > 1:
            x = {name: [column] for name, column in zip(specs, x[""], strict=True)}
        fields = {}
        for name, columns in x.items():
            spec = next(iter(specs.values())) if len(specs) == 1 else named(specs, name)
            fields[name] = self._input(columns, spec or Input(name), log)
        return fields[""] if list(x) == [""] else fields

    def _input(self, columns: list[int], spec: Input, log: Log) -> Field:
        shape: tuple[int, ...] = (len(columns),)
        if spec.shape is not None and _size(spec) == len(columns):
            shape = tuple(filter(None, spec.shape))
        if len(shape) > 1:
            log.note(f"{self._label(columns)}: read row by row into shape {shape}")
        text = spec.dtype == "string" or (not spec.dtype and self.kinds[columns[0]] == "text")
        single = spec.dtype in (None, "float32") and spec.vocabulary is None
        dtype = "object" if text else "float32" if single else "float64"
        array = self.array(columns, shape, dtype, log)
        return Field(
            self._label(columns),
            array,
            self._offer("--x"),
            flat=True,
            columns=self._named(columns),
            guessed=() if self.options.x else tuple(self.names[column] for column in columns),
        )

    def _field(self, columns: list[int], log: Log) -> Field:
        single = len(columns) == 1
        dtype = "object" if single and self.kinds[columns[0]] == "text" else "float64"
        array = self.array(columns, () if single else (len(columns),), dtype, log)
        return Field(self._label(columns), array, flat=True, columns=self._named(columns))

    def _labels(self, y: Choice, outputs: Sequence[Output], log: Log) -> Group | None:
        if list(y) != [""]:
            return {name: self._field(columns, log) for name, columns in y.items()} or None
        if len(y[""]) == len(outputs):
            return [self._field([column], log) for column in y[""]]
        return self._field(y[""], log)


def _size(spec: Input) -> int | None:
    if spec.shape is None or None in spec.shape:
        return None
    return math.prod(filter(None, spec.shape))
