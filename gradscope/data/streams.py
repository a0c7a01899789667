"""tf.data.Dataset and keras.utils.PyDataset.

These may reshuffle or augment on every pass, so they are read exactly once, into temporary
files. From then on a row number means one example.
"""

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from gradscope.base.errors import Doubt, GradscopeError
from gradscope.base.messages import Message
from gradscope.base.spec import Output
from gradscope.data import limits
from gradscope.data.arrays import Array, MemoryArray, is_text
from gradscope.data.contents import Contents, Inputs
from gradscope.data.live import is_several, open_live, to_array
from gradscope.data.log import Log
from gradscope.data.matching import Selection
from gradscope.data.npyfile import FileBytes, RawArray
from gradscope.data.options import DataOptions, rows_needed
from gradscope.data.uneven import Padded

INFINITE = -1  # tf.data's cardinality; -2 is unknown
_COMPARED_ROWS = 1024
BOUND = "Say how many rows to read, as in slice='0:1000'."


def _is_tf_dataset(data: Any) -> bool:
    return hasattr(data, "element_spec") and hasattr(data, "cardinality")


def is_stream(data: Any) -> bool:
    return _is_tf_dataset(data) or any(
        base.__name__ in ("PyDataset", "Sequence") and "keras" in base.__module__
        for base in type(data).__mro__
    )


def _mapped(function: Callable[[str, Any], Any], item: Any, path: str = "") -> Any:
    """The same structure with the function applied to each leaf and its path."""
    if isinstance(item, Mapping):
        return {key: _mapped(function, part, f"{path}[{key!r}]") for key, part in item.items()}
    if isinstance(item, tuple) or is_several(item):
        return tuple(_mapped(function, part, f"{path}[{i}]") for i, part in enumerate(item))
    return None if item is None else function(path, item)


def _leaves(item: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _mapped(found.__setitem__, item)
    return found


def _is_batched(dataset: Any, inputs: Inputs) -> bool:
    specs = dataset.element_spec
    shapes = [getattr(spec, "shape", None) for spec in _leaves(specs).values()]
    known = [tuple(shape) for shape in shapes if shape is not None and shape.rank is not None]
    if len(known) < len(shapes):  # from a Python function: look at an element
        first = next(iter(dataset), ())
        known = [to_array(leaf, "the dataset").shape for leaf in _leaves(first).values()]
    if not known or () in known or len({shape[0] for shape in known} - {None}) > 1:
        return False
    x = known[: len(_leaves(specs[0] if isinstance(specs, tuple) else specs))]
    wanted = [spec.shape for spec in inputs or () if spec.shape is not None]
    if len(wanted) == len(x):
        extra = sum(map(len, x)) - sum(map(len, wanted))
        # An axis of size 1, missing or spare, could pass for the batch axis.
        if not any(shape[-1:] == (1,) for shape in (*x, *wanted)) or extra < 0:
            return extra > 0
    return known[0][0] is None or _has_batch_step(dataset)


def _has_batch_step(dataset: Any) -> bool:
    """A batch of fixed size shows only in how the dataset was put together."""
    kind = type(dataset).__name__
    if "Unbatch" in kind or "Batch" in kind:
        return "Unbatch" not in kind
    return any(map(_has_batch_step, dataset._inputs()))


def _batches(data: Any, inputs: Inputs, needed: int | None) -> tuple[Iterator[Any], int]:
    """The batches, and how many elements there are (negative when that is not known)."""
    if _is_tf_dataset(data):
        count = int(data.cardinality())
        if _is_batched(data, inputs):
            return iter(data), count
        rows = data if needed is None else data.take(needed)
        shapes = [getattr(spec, "shape", None) for spec in _leaves(data.element_spec).values()]
        regular = all(shape is not None and shape.is_fully_defined() for shape in shapes)
        return iter(rows.batch(64 if regular else 1)), count
    try:
        length = data.num_batches if hasattr(type(data), "num_batches") else len(data)
    except (TypeError, NotImplementedError):
        length = None
    numbers = itertools.count() if length is None else range(length)
    return (data[number] for number in numbers), INFINITE if length is None else length


class Spool:
    """One leaf of the batches, gathered end to end. Rows may differ in their first size."""

    def __init__(self, label: str, first: Array, resources: ExitStack) -> None:
        self.label, self.tail, self.dtype = label, first.shape[1:], first.dtype
        self.lengths, self.texts = list[np.ndarray](), list[np.ndarray]()
        self.file = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def add(self, rows: Array) -> int:
        """Keep the rows, and give their size in bytes."""
        text = is_text(self.dtype) and is_text(rows.dtype)
        alike = len(rows.shape) == len(self.tail) + 1 and rows.shape[2:] == self.tail[1:]
        if not alike or not (text or np.can_cast(rows.dtype, self.dtype)):
            raise GradscopeError(
                f"row {sum(map(len, self.lengths))} of {self.label} is {rows.dtype} "
                f"{rows.shape[1:]}, but earlier rows are {self.dtype} {self.tail}.\nPad every "
                "batch to one shape, or pass the batches one at a time to gradscope.Scope."
            )
        if isinstance(rows, Padded):
            self.lengths.append(rows.lengths)
            rows = rows.steps
        else:
            self.lengths.append(np.broadcast_to(math.prod(rows.shape[1:2]), rows.shape[0]))
        if not rows.shape[0]:
            return 0
        values = rows.take(np.arange(rows.shape[0]))
        if text:
            self.texts.append(values.astype(object).reshape(-1, *self.tail[1:]))
            return sum(map(len, values.flat))
        return self.file.write(values.astype(self.dtype, copy=False).tobytes())

    def array(self) -> Array:
        lengths = np.concatenate(self.lengths)

        def shaped(*shape: int) -> Array:
            if self.texts:
                return MemoryArray(np.concatenate(self.texts).reshape(shape))
            source = FileBytes(self.file, self.label, 0, self.file.tell())
            return RawArray(source, self.label, shape, self.dtype)

        if (lengths == lengths[0]).all():
            return shaped(len(lengths), *self.tail)
        return Padded(shaped(int(lengths.sum()), *self.tail[1:]), lengths)


class Stream(Contents):
    def __init__(self, data: Any, options: DataOptions, resources: ExitStack) -> None:
        super().__init__("the dataset", options, resources)
        self.data = data
        self.gathered: Contents | None = None
        self._inputs: Inputs = None
        self._first_pass: object = None

    def select(self, inputs: Inputs, outputs: Sequence[Output], log: Log) -> Selection:
        if self.gathered is None:
            self._inputs, self._first_pass = inputs, self._pass(inputs, rows_needed(self.options))
            self.gathered = open_live(self._first_pass, self.options, self.resources)
            self.gathered.files = self.files
        log.note("the dataset is read once: if it reshuffles, row numbers hold for that pass only")
        return self.gathered.select(inputs, outputs, log)

    def by_number(self) -> None:
        """Only a second pass can tell: a generator may shuffle where no graph shows it."""
        needed = rows_needed(self.options)
        longer = needed and max(needed, _COMPARED_ROWS)
        first, second = _leaves(self._first_pass), {}
        with suppress(GradscopeError):  # it may run only once
            first = first if longer == needed else _leaves(self._pass(self._inputs, longer))
            second = _leaves(self._pass(self._inputs, longer))
        alike = [array for path, array in first.items() if _equal(array, second.get(path))]
        # Augmentation changes the inputs, but labels or ids that stay in place show the order.
        steady = len(alike) == len(first) or any(map(_shows_order, alike))
        if not steady or _shuffles_between_epochs(self.data):
            raise Doubt(
                "the dataset may give other rows on each pass, so a row's number does not find "
                "the same example again.\nPass it without shuffling. Or give a dict with an "
                + Message("array of names as {--id=}, and choose rows by name.")
            )

    def _pass(self, inputs: Inputs, needed: int | None) -> object:
        try:
            return self._gather(inputs, needed)
        except (GradscopeError, MemoryError):
            raise
        except Exception as error:  # the user's own pipeline, or a full temporary folder
            last = str(error).strip().partition("\n")[0][:300]
            raise GradscopeError(
                f"reading the dataset failed with {type(error).__name__}: {last}"
            ) from error

    def _gather(self, inputs: Inputs, needed: int | None) -> Any:
        batches, count = _batches(self.data, inputs, needed)
        if count == INFINITE and needed is None:
            raise GradscopeError(f"the dataset repeats for ever.\n{BOUND}")
        spools: dict[str, Spool] = {}
        structure, rows, size = None, 0, 0
        for batch in batches:
            leaves = {
                path: to_array(leaf, f"dataset element{path}")
                for path, leaf in _leaves(batch).items()
            }
            if structure is None:
                structure = batch
                for path, first in leaves.items():
                    spools[path] = Spool(f"dataset element{path}", first, self.resources)
            lengths = {values.shape[:1] for values in leaves.values()}
            if leaves.keys() != spools.keys() or len(lengths) != 1 or () in lengths:
                shapes = [values.shape for values in leaves.values()]
                raise GradscopeError(
                    f"the batch at row {rows} of the dataset holds arrays of shapes {shapes}.\n"
                    "Every batch needs the same arrays, of equal length."
                )
            size += sum(spools[path].add(values) for path, values in leaves.items())
            rows += (length := lengths.pop()[0])
            if needed is not None and rows >= needed:
                break
            if count == INFINITE and not length:  # a PyDataset that has sliced past its arrays
                break
            too_much = rows > limits.STREAM_ROWS or size > limits.STREAM_BYTES
            if needed is None and count < 0 and too_much:
                raise GradscopeError(
                    f"the dataset does not know its length, and has not ended after {rows:,} "
                    f"rows.\n{BOUND}"
                )
        if not rows:
            raise GradscopeError("the dataset is empty.")
        return _mapped(lambda path, _: spools[path].array(), structure)


def _shuffles_between_epochs(data: object) -> bool:
    """A PyDataset shuffles in its hooks, which are not ours to call."""
    hooks = (getattr(type(data), name, None) for name in ("on_epoch_begin", "on_epoch_end"))
    own = any(
        hook and not hook.__qualname__.startswith(("PyDataset.", "Sequence.")) for hook in hooks
    )
    return own and bool(getattr(data, "shuffle", True))


def _equal(first: Array, second: Array | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    return all(
        np.array_equal(values, second.take(rows), equal_nan=values.dtype.kind == "f")
        for rows, values in first.blocks(range(first.shape[0]))
    )


def _shows_order(array: Array) -> bool:
    """Whether a shuffle would surely have changed it."""
    _, values = next(array.blocks(range(array.shape[0])))
    counts = Counter(map(repr, values.reshape(len(values), -1)[:, :64].tolist())).values()
    arrangements = math.lgamma(len(values) + 1) - sum(math.lgamma(n + 1) for n in counts)
    return arrangements > math.log(10_000)
