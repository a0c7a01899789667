"""What a data source holds, and the choice among its named arrays."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message, Option
from gradscope.base.spec import Input, Output
from gradscope.data import keys
from gradscope.data.arrays import Array, Field, Group, as_text, is_text
from gradscope.data.inputs import fitted
from gradscope.data.log import Log
from gradscope.data.matching import Selection, named
from gradscope.data.npyfile import open_npy
from gradscope.data.options import DataOptions

T = TypeVar("T")
# The model's inputs, or None when it declares none.
Inputs = Sequence[Input] | None
NOT_INPUTS = ("y", "arr_1", *keys.LABELS, *keys.WEIGHTS)


class Contents:
    """Named arrays. A format with other habits overrides `select`."""

    is_text = False  # read from a text file
    is_live = True  # passed from Python

    def __init__(self, name: str, options: DataOptions, resources: ExitStack) -> None:
        self.name, self.options, self.resources = name, options, resources
        self.arrays: dict[str, Array] = {}
        self.files: list[Path] = []
        self.log = Log()  # what opening had to say
        self._beside: dict[str, Field] = {}

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        """Choose arrays for the inputs and, where outputs are given, labels and weights."""
        split = self.options.split
        x_keys = self.assign(self.options.x, inputs, "x", lambda key: key)
        if x_keys is None:
            x_keys, split = self._find_inputs(inputs, log)
        used = list(x_keys.values()) if isinstance(x_keys, dict) else x_keys
        x = self._fields(x_keys)
        split = split or next(filter(None, map(keys.qualifier, used)), "")
        names, groups = (
            self.field(next(iter(keys.spelled(self.arrays, [key], split)), key)) if key else None
            for key in (self.options.id, self.options.group)
        )
        if not any(spec.loss for spec in outputs):
            return Selection(x, names=names, groups=groups, split=split)
        free = [key for key in self.arrays if key not in used]
        y: Group | None = self.assign(self.options.y, outputs, "y", self.label_array)
        weights = self.given_weights() or self._find_weights(free, outputs, split, log)
        if y is None:
            y = self._find_labels(free, outputs, split, len(used), log)
        offer = self._offer(Message("{--y KEY} or {--y FILE.npy}"))
        missing = f"none are found in {self.name}.\n" + offer
        return Selection(x, y, weights, missing, names, groups, split)

    def by_number(self) -> None:
        """Refuse, if a row's number would not find the same example in the next run."""

    def field(self, key: str) -> Field:
        """The array that the user named: a key, or a .npy file beside the data."""
        found = keys.spelled(self.arrays, [key], self.options.split or "")
        found = found or keys.spelled(self.arrays, [key])
        if len(found) == 1:
            return Field(f"'{found[0]}' in {self.name}", self.arrays[found[0]])
        if beside := self.beside(key):
            return beside
        raise GradscopeError(f"{self.name} has no array '{key}'.\nIt holds: {self._list()}.")

    def label_array(self, key: str) -> Field:
        """The same, with the classes' order where the source states one."""
        return self.field(key)

    def beside(self, key: str) -> Field | None:
        if key not in self._beside and (key.lower().endswith(".npy") or os.path.isfile(key)):
            self._beside[key] = Field(key, open_npy(Path(key), self.resources))
            self.files.append(Path(key))
        return self._beside.get(key)

    def given_weights(self) -> Field | None:
        key = self.options.sample_weight
        return None if key is None else self.field(key)

    def assign(
        self,
        given: Sequence[str],
        specs: Sequence[Input] | Sequence[Output] | None,
        option: str,
        get: Callable[[str], T],
    ) -> list[T] | dict[str, T] | None:
        """Read repeated KEY options as a list, and NAME=KEY options as a dict."""
        pairs = [
            ("", item) if item in self.arrays or "=" not in item else tuple(item.split("=", 1))
            for item in given
        ]
        if not any(name for name, _ in pairs):
            return [get(key) for _, key in pairs] or None
        known = {spec.name: spec.name for spec in specs or ()}
        chosen = {}
        for name, key in pairs:
            target = named(known, name) if known else name
            if not target or target in chosen:
                names = f" The model's names are: {listing(known)}." if known else ""
                given_as = Option(option, f"{name}={key}" if name else key)
                role = "input" if option == "x" else "output"
                raise GradscopeError(
                    Message("{} does not name a further {} of the model.\n", given_as, role)
                    + Message("Write every {} as NAME=KEY, each name once.", Option(option))
                    + names
                )
            chosen[target] = get(key)
        return chosen

    def _fields(self, chosen: list[str] | dict[str, str]) -> Group:
        def hinted(key: str) -> Field:
            field = self._with_names(self.field(key))
            others = [
                other
                for other, array in self.arrays.items()
                if array is not field.array and not keys.has_role(other, NOT_INPUTS)
            ]
            hint = Message(
                "Other arrays in {}: {}. Choose one with {--x=}.", self.name, self._list(others)
            )
            return replace(field, hint=hint) if others else field

        if isinstance(chosen, dict):
            return {name: hinted(key) for name, key in chosen.items()}
        return hinted(chosen[0]) if len(chosen) == 1 else [hinted(key) for key in chosen]

    def _with_names(self, field: Field) -> Field:
        """An array of texts such as `feature_names` names the last axis of an input."""
        for array in (self.arrays[key] for key in keys.spelled(self.arrays, keys.FEATURE_NAMES)):
            if array.shape == field.array.shape[1:][-1:] != () and is_text(array.dtype):
                with suppress(GradscopeError):  # a pickled one is never read
                    names = array.take(np.arange(array.shape[0]))
                    return replace(field, names=tuple(map(as_text, names)))
        return field

    def _list(self, chosen: Sequence[str] | None = None) -> str:
        shown = self.arrays if chosen is None else chosen
        return listing((f"{key} {self.arrays[key].shape}" for key in shown), most=12)

    def _offer(self, how: Message) -> Message:
        return Message("It holds: {}. Choose with {}.", self._list(), how)

    def _find_inputs(self, inputs: Inputs, log: Log) -> tuple[list[str], str]:
        specs = inputs or [Input("input")]
        # Labels named by the user tell which split is meant.
        implied = [keys.qualifier(key) for key in self.options.y if key in self.arrays]
        usual = ["", *keys.preferred(self.options.about_training)]
        splits = [self.options.split] if self.options.split else [*implied, *usual]
        found = {split: hit for split in splits if (hit := self._inputs_in(split, specs))}
        rivals = [key for key in self.arrays if not keys.has_role(key, NOT_INPUTS)]
        if not found and not self.options.split and len(specs) == 1:
            taken = (*self.options.y, self.options.id, self.options.group)
            rest = [key for key in rivals if key not in taken]
            if len(rest := self._fitting(rest, specs[0])) == 1:
                found = {keys.qualifier(rest[0]): rest}
        if not found:
            where = f"split '{self.options.split}' of " if self.options.split else ""
            names = f" ({listing(spec.name for spec in inputs)})" if inputs else ""
            raise GradscopeError(
                f"cannot tell which arrays in {where}{self.name} are the model's inputs{names}.\n"
                + self._offer(Message("{--x KEY}" if len(specs) == 1 else "{--x INPUT=KEY}"))
            )
        split, chosen = next(iter(found.items()))
        if set(rivals) - set(chosen) or chosen not in (["x"], [spec.name for spec in specs]):
            others = [other for other in found if other not in ("", split)]
            more = Message(" ({--split {}} for another)", listing(others)) if others else ""
            log.note(f"inputs: {listing(map(repr, chosen))} in {self.name}" + more)
        return chosen, split

    def _fitting(self, found: list[str], spec: Input) -> list[str]:
        """Of several candidates, those of the right shape."""
        if len(found) < 2:
            return found
        shapes = {key: self.arrays[key].shape for key in found}
        return [k for k, s in shapes.items() if s and fitted(s[1:], spec.shape) is not None]

    def _inputs_in(self, split: str, specs: Sequence[Input]) -> list[str] | None:
        if len(specs) > 1:
            return _several(list(self.arrays), [spec.name for spec in specs], "x", split, 0)
        name = specs[0].name
        for names in ([name], ["x"], [f"x/{name}"], keys.INPUTS, ["arr_0"]):
            if found := keys.spelled(
                [k for k in self.arrays if k != self.options.id], names, split
            ):
                if len(chosen := self._fitting(found, specs[0])) != 1:
                    raise self._unclear(found, "the input", "x")
                return chosen
        return None

    def _unclear(self, found: list[str], role: str, option: str) -> GradscopeError:
        return GradscopeError(
            f"{listing(map(repr, found))} in {self.name} could each be {role}.\n"
            + self._offer(Message.of([Option(option, "KEY")]))
        )

    def _one(
        self, free: list[str], tiers: Sequence[Sequence[str]], split: str, role: str, option: str
    ) -> str | None:
        for variant in _variants(split):
            for names in tiers:
                if found := keys.spelled(free, names, variant):
                    if len(found) > 1:
                        raise self._unclear(found, role, option)
                    return found[0]
        return None

    def _find_labels(
        self, free: list[str], outputs: Sequence[Output], split: str, inputs: int, log: Log
    ) -> Group | None:
        names = [spec.name for spec in outputs if spec.loss]
        if len(names) == 1:
            tiers = (names, ["y"], [f"y/{names[0]}"], keys.LABELS, [f"arr_{inputs}"])
            key = self._one(free, tiers, split, "the labels", "y")
            found = [key] if key else None
        else:
            hits = (_several(free, names, "y", variant, inputs) for variant in _variants(split))
            found = next(filter(None, hits), None)
        if not found:
            return None
        if found not in (["y"], names) or any(
            keys.has_role(key, ("y", *keys.LABELS)) for key in set(free) - set(found)
        ):
            log.note(f"labels: {listing(map(repr, found))} in {self.name}")
        return {name: self.label_array(key) for name, key in zip(names, found, strict=True)}

    def _find_weights(
        self, free: list[str], outputs: Sequence[Output], split: str, log: Log
    ) -> Group | None:
        found = {}
        for name in (spec.name for spec in outputs if spec.loss):
            own = [form for word in keys.WEIGHTS for form in (word + name, name + word)]
            key = self._one(free, (own, keys.WEIGHTS), split, "the weights", "sample_weight")
            if key:
                found[name] = self.field(key)
                log.note(f"sample weights: {found[name].label}")
        return found or None


def _variants(split: str) -> list[str]:
    """x_noisy may share plain y, but x_test may not: that y belongs to other rows."""
    return [split] if not split or keys.plain(split) in keys.SPLIT_NAMES else [split, ""]


def _several(
    free: list[str], names: list[str], letter: str, split: str, first: int
) -> list[str] | None:
    """A key for each name: by the names, or numbered as x0, x1, as x1, x2 or as arr_0, arr_1."""
    count = len(names)
    schemes = [names, [letter + name for name in names], [name + letter for name in names]]
    for stem, start in ((letter, 0), (letter, 1), ("arr", first)):
        schemes.append([f"{stem}{start + number}" for number in range(count)])
    for scheme in schemes:
        found = [keys.spelled(free, [name], split) for name in scheme]
        if all(len(hits) == 1 for hits in found):
            return [hits[0] for hits in found]
    return None
