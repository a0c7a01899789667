"""The choice of inputs, labels and weights among the columns of a table."""

import fnmatch
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from gradscope.base.errors import Doubt, GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.spec import Input, Output
from gradscope.data import keys, roles
from gradscope.data.arrays import Field, Group
from gradscope.data.contents import Contents, Inputs
from gradscope.data.fields import input_field, label_field, number_field, size_of
from gradscope.data.grid import Cells, Grid
from gradscope.data.log import Log
from gradscope.data.matching import Selection, named
from gradscope.data.options import parse_slice, rows_needed
from gradscope.data.totals import LAST_ROWS, Summary, find_subtotal, find_summary

Choice = dict[str, list[int]]  # the columns for each name; "" when the user gave none
_INPUTS, _LABELS = Message("{--x COLUMN}"), Message("{--y COLUMN}")


class Columns(Contents, Grid):
    """A table. Without --x, the inputs are the columns that have no other use."""

    def note_skipped(self, log: Log) -> None:
        """Say what was passed over while the rows were counted."""

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        options, labelled = self.options, [spec for spec in outputs if spec.loss]
        if options.split:
            raise GradscopeError.of(
                "{} is one table, with no splits. Use {--slice=} instead.", self.name
            )
        y_files = [item for item in options.y if self._is_file(item)]
        weight = options.sample_weight
        weight_file = weight is not None and self._is_file(weight)
        x = self._given(options.x)
        taken = [column for columns in x.values() for column in columns]
        ids = self._find(options.id)[:1] if options.id else []
        if set(ids) & set(taken):
            x = {name: [column for column in own if column not in ids] for name, own in x.items()}
            log.note(f"{self.label(ids)}: names the rows, so it is no input")
        taken += ids
        y = self._given([item for item in options.y if item not in y_files])
        if not options.y:
            y = self._usual_labels(labelled, None if x else inputs or (), taken, log)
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
        texts = any(self.kinds[n] == "text" or n in self.quoted for n in label_columns)
        counted = texts or options.class_weight == "balanced" or bool(y_files) or weight_file
        rows = self._count(None if labelled and counted else rows_needed(options), log)
        names, grouped = (
            Field(self.label(own), Cells(self, own, (rows,), "object")) if own else None
            for own in (ids, groups)
        )
        fields = self._inputs(x, inputs, rows, log)
        selection = Selection(fields, names=names or self.own_names(rows), groups=grouped)
        if not labelled:
            return selection
        if weights:
            log.note(f"sample weights: {self.label(weights)}")
        labels = self.assign(y_files, outputs, "y", self.field) or self._labels(y, labelled, rows)
        return replace(
            selection,
            y=labels,
            weights=number_field(self, weights, rows) if weights else self.given_weights(),
            no_labels=f"no column of {self.name} is marked as the labels.\n" + self._offer(_LABELS),
        )

    @cached_property
    def _summary(self) -> Summary | None:
        return find_summary(self, self.length(len(self.sample)))

    def _count(self, needed: int | None, log: Log) -> int:
        """The rows of data, or at least those that are needed."""
        length = self.length(needed)
        self.note_skipped(log)
        summary = self._summary if needed is None or length < needed + LAST_ROWS else None
        stated = self.options.stated_slice or self.options.slice
        row = None if stated else find_subtotal(self, summary.start if summary else length)
        if row is not None:
            raise Doubt(
                f"{self.row_label(row)} holds the sums of other rows, so it may not be data.\n"
                + Message("Remove such rows, or say which rows are data with {--slice START:STOP}.")
            )
        if summary is None:
            return length
        stop = parse_slice(stated).stop
        if summary.certain:
            log.note(f"{self.name}: left out row {summary.start} and on, as totals of the others")
        if summary.certain or (stop is not None and 0 <= stop <= summary.start):
            return summary.start
        if stop is None or stop > length:
            raise Doubt(
                f"row {summary.start} of {self.name} {summary.sign}, so it may not be data.\n"
                + Message("Leave it out with {--slice 0:{}}, ", summary.start)
                + Message("or keep it with {--slice 0:{}}.", length)
            )
        return length

    def _offer(self, how: Message) -> Message:
        ends = self.names if len(self.names) < 13 else [*self.names[:6], "...", *self.names[-5:]]
        shown = listing((name or "(unnamed)" for name in ends), most=12)
        return Message("Its columns are: {}. Choose with {}.", shown, how)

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
            offer = self._offer(Message("{--x=} or {--y COLUMN}"))
            raise GradscopeError(f"{self.name} has no column '{key}'.\n" + offer)
        order = (*self.options.known_inputs, *self.options.known_labels)
        known = {keys.plain(name): place for place, name in enumerate(order)}
        return sorted(found, key=lambda i: known.get(keys.plain(self.names[i]), len(known)))

    def _given(self, items: Sequence[str]) -> Choice:
        choice: Choice = {}
        for item in items:
            name, _, key = ("", "", item) if item in self.names else item.rpartition("=")
            choice.setdefault(name, []).extend(self._find(key))
        return choice

    def _spelled(self, names: Sequence[str], taken: Sequence[int]) -> list[int]:
        forms = {keys.plain(name) for name in names}
        return [i for i, n in enumerate(self.names) if keys.plain(n) in forms and i not in taken]

    def _usual_labels(
        self, outputs: Sequence[Output], unfed: Inputs, taken: list[int], log: Log
    ) -> Choice:
        """`unfed` are the model's inputs, unless the user has chosen columns for them."""
        choice = {spec.name: self._spelled([spec.name], taken) for spec in outputs}
        if not (choice and all(choice.values())):
            if unfed and len(unfed) > 1:
                taken = [*taken, *self._spelled([spec.name for spec in unfed], taken)]
            found = self._spelled(("y", *keys.LABELS), taken)
            found = [n for n in found if not self._is_coordinate(n, found, unfed, taken)]
            if len(found) > 1:
                raise GradscopeError(
                    f"{self.label(found)} could each be the labels.\n" + self._offer(_LABELS)
                )
            choice = {"": found} if found else {}
        for columns in choice.values():
            log.note(f"labels: {self.label(columns)}")
        return choice

    def _is_coordinate(self, y: int, labels: list[int], unfed: Inputs, taken: list[int]) -> bool:
        """Whether a column that is named like labels is the partner of a column `x`."""
        xs = self._spelled(["x"], ())
        if not xs or keys.plain(self.names[y]) != "y":
            return False
        if known := [keys.plain(name) for name in self.options.known_inputs]:
            return "y" in known
        free = self._holding("number", [*taken, *labels, *self._spelled(keys.WEIGHTS, ())])
        free = sorted(set(free) - set(roles.plain_ids(self, free)))
        size = size_of(unfed[0]) if unfed and len(unfed) == 1 else None
        if self.kinds[y] == "number" and size == self.width([*free, y]) and xs[0] in free:
            return True  # the model needs it
        if len(labels) == 1 and set(free) - set(xs) and roles.may_be_coordinate(self, xs[0], y):
            raise Doubt(
                f"{self.label([y])} may be the labels, or a coordinate beside "
                f"{self.names[xs[0]]!r}.\n" + self._offer(_LABELS)
            )
        return False

    def _holding(self, kind: str, taken: Sequence[int]) -> list[int]:
        """The free columns that can give numbers, or text."""
        kinds = ("number", "empty", "list") if kind == "number" else (kind,)
        free = set(range(len(self.names))) - set(taken)
        free = {i for i in free if not roles.INDEX.fullmatch(self.names[i])}
        return sorted({i for i in free if self.kinds[i] in kinds} or free & self.quoted)

    def _usual_inputs(self, inputs: Inputs, taken: list[int], log: Log) -> Choice:
        choice = {spec.name: self._spelled([spec.name], taken) for spec in inputs or ()}
        spec = inputs[0] if inputs else Input("input")
        size = size_of(spec)
        lists = all(self.kinds[n] == "list" for columns in choice.values() for n in columns)
        if choice and all(choice.values()) and (len(choice) > 1 or size == 1 or lists):
            return choice
        unmatched = [spec for spec in inputs or () if not choice[spec.name]]
        if len(choice) > 1 and len(unmatched) == 1:  # the numbers, beside some columns of text
            taken = [*taken, *(column for columns in choice.values() for column in columns)]
            return choice | {unmatched[0].name: self._usual_inputs(unmatched, taken, log)[""]}
        if len(choice) > 1:
            raise GradscopeError(
                f"cannot tell which columns of {self.name} feed the inputs {listing(choice)}.\n"
                + self._offer(Message("{--x INPUT=COLUMN,COLUMN}"))
            )
        kind = "text" if spec.dtype == "string" else "number"
        columns = self._without_surplus(self._holding(kind, taken), size)
        left = sorted(set(range(len(self.names))) - {*taken, *columns})
        unused = f" (leaving out {listing(repr(self.names[i]) for i in left)})" if left else ""
        if not columns or size not in (None, self.width(columns)):
            raise GradscopeError(
                f"the model's input '{spec.name}' takes {size or 'some'} value(s) a row, but "
                f"{self.name} has {self.width(columns)} column(s) of {kind}s{unused}.\n"
                + self._offer(Message("{--y COLUMN} for the labels, or {--x COLUMN}"))
            )
        new = [n for n in columns if self.names[n] not in self.options.known_inputs]
        if kind == "number" and not spec.vocabulary and (ids := roles.stand_ins(self, new, left)):
            raise Doubt(
                f"{self.label(ids)} looks like a row id, and would be an input{unused}.\n"
                + Message("Name the inputs with {--x=}, or the id with {--id=}.")
            )
        if left:
            log.note(f"{self.label(left)}: left out, as an index, an id or no {kind}")
        log.note(f"inputs: {self.label(columns)}")
        return {"": columns}

    def _without_surplus(self, columns: list[int], size: int | None) -> list[int]:
        """While there are too many, drop those that are least like features."""
        known = [column for column in columns if self.names[column] in self.options.known_inputs]
        if known and self.width(known) == size:
            return known
        lists = [column for column in columns if self.kinds[column] == "list"]
        if len(lists) == 1 and size in (None, self.width(lists)):
            return lists
        if size is not None and self.width(columns) > size:
            ids = roles.plain_ids(self, columns)
            columns = [n for n in columns if n not in ids and self.kinds[n] != "empty"]
        if size is None or self.width(columns) > size:
            codes = roles.codes(self, columns)
            columns = [column for column in columns if column not in codes] or columns
        return columns

    def _inputs(self, x: Choice, inputs: Inputs, rows: int, log: Log) -> Group:
        specs = {spec.name: spec for spec in inputs or ()}
        if list(x) == [""] and len(x[""]) == len(specs) > 1:
            x = {name: [column] for name, column in zip(specs, x[""], strict=True)}
        fields = {}
        for name, columns in x.items():
            spec = next(iter(specs.values())) if len(specs) == 1 else named(specs, name)
            field = input_field(self, columns, rows, spec or Input(name), log)
            plain = not (self.options.x or any(self.kinds[n] == "list" for n in columns))
            guessed = tuple(self.names[column] for column in columns) if plain else ()
            fields[name] = replace(field, hint=self._offer(_INPUTS), guessed=guessed)
        return fields[""] if list(x) == [""] else fields

    def _labels(self, y: Choice, outputs: Sequence[Output], rows: int) -> Group | None:
        def field(columns: list[int], spec: Output | None) -> Field:
            return label_field(self, columns, rows, spec or outputs[0], bool(self.options.classes))

        if list(y) != [""]:
            specs = {spec.name: spec for spec in outputs}
            return {name: field(columns, named(specs, name)) for name, columns in y.items()} or None
        if len(y[""]) == len(outputs):
            return [field([column], spec) for column, spec in zip(y[""], outputs, strict=True)]
        return field(y[""], outputs[0])
