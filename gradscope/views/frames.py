"""A result's own table, a block of rows at a time, for `to_pandas` and `show --csv`."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gradscope.base.errors import GradscopeError
from gradscope.base.text import shape_text
from gradscope.store import Stored
from gradscope.store.result import main_tensors, missing_tensors
from gradscope.views.curvature import traces
from gradscope.views.examples import Samples, attributions, feature_names, is_sequence, words_of
from gradscope.views.groups import pairs
from gradscope.views.scores import row_title, value_text
from gradscope.views.values import Entry, entries

Block = dict[str, np.ndarray]

SPREADSHEET_COLUMNS = 16_384
_CELLS_AT_ONCE, _MOST_FEATURES = 100_000, 1000
_OF_FINDINGS = (
    "severity",
    "code",
    "where",
    "message",
    "advice",
    "example_count",
    "examples",
    "example_names",
)


def blocks_of(result: Stored, name: str | None = None) -> Iterator[Block]:
    """There is always a block, though it may have no rows."""
    command = result.attrs.get("command")
    if name is not None and (name != "examples" or name in result):
        array = result[name]
        if (count := math.prod(array.shape[1:])) > SPREADSHEET_COLUMNS:
            raise GradscopeError(
                f"'{name}' would need {count:,} columns, and a spreadsheet has "
                f"{SPREADSHEET_COLUMNS:,}.\nLeave out the name for the command's table, or read "
                "the tensor with gradscope.open."
            )
        headings = [name + "".join(f"[{i}]" for i in at) for at in np.ndindex(array.shape[1:])]
        return _by_rows(result, {name: headings})
    if name == "examples":
        return _by_rows(result, _of_examples(result))
    if "history/step" in result:
        found = [
            e for e in result.tensors if e["group"].startswith("history") and len(e["shape"]) == 1
        ]
        found.sort(key=lambda e: (e["group"] != "history", e["name"] != "step"))
        columns = {e["path"]: [f"{e['group']}/{e['name']}".removeprefix("history/")] for e in found}
        return _by_rows(result, columns, {"record": result.records.get("labels")})
    if command == "doctor":
        return _of_records(result.records["findings"], _OF_FINDINGS)
    if command == "shapes":
        return _of_records(
            result.records["shapes"], ("name", "shape", "kind", "values_shape", "reason")
        )
    if command == "compare":
        return _of_pairs(result)
    if command == "curvature":
        return _of_records(traces(result), ("name", "source_shape", "trace", "standard_error"))
    if command == "aggregate":
        weights = sorted(
            main_tensors(result) + missing_tensors(result), key=lambda e: e.get("weight_index", 0)
        )
        keys = [
            k
            for k in ("name", "source_shape", "norm", "snr", "note", "reason")
            if any(k in e for e in weights)
        ]
        return _of_records(weights, keys)
    if command == "input":
        return _of_attributions(result)
    return _with_scores(result)


def _of_examples(result: Stored) -> dict[str, list[str]]:
    columns = {
        entry["path"]: [entry["name"] if group == "examples" else f"{group}/{entry['name']}"]
        for group in ("examples", "scores", "norms")
        for entry in entries(result, group)
        if len(entry["shape"]) == 1
    }
    if not columns:
        raise GradscopeError(f"{result.path or 'the result'} has no per-example table.")
    first = ("examples/index", "examples/name")
    return dict(sorted(columns.items(), key=lambda column: (*first, column[0]).index(column[0])))


def _by_rows(
    result: Stored,
    columns: Mapping[str, list[str]],
    more: Mapping[str, Sequence[str] | None] | None = None,
) -> Iterator[Block]:
    """`columns` has a heading for each value in a row of each tensor."""
    arrays = {path: a if (a := result[path]).shape else np.asarray(a)[None] for path in columns}
    rows, names = len(next(iter(arrays.values()))), result.attrs.get("classes")
    step = max(64, _CELLS_AT_ONCE // max(1, sum(map(len, columns.values()))))
    for start in range(0, rows, step):
        block: Block = {}
        for path, headings in columns.items():
            values = arrays[path][start : start + step].reshape(-1, len(headings))
            if path == "examples/class" and names:
                values = np.array([*names, ""], object)[np.minimum(values, len(names))]
            for heading, column in zip(headings, values.T, strict=True):
                block[f"{path}/{heading}" if heading in block else heading] = column
        yield block | {
            k: np.array(v[start : start + step], object) for k, v in (more or {}).items() if v
        }


def _with_scores(result: Stored) -> Iterator[Block]:
    """Each example, with its place among the top ones, or its influence on each query."""
    top = {r["row"]: r | {"rank": n} for n, r in enumerate(result.records.get("top", []), 1)}
    queries = [f"query {row_title(query)}" for query in result.records.get("queries", [])]
    start = 0
    for block in _by_rows(result, _of_examples(result)):
        rows = block["index"].tolist()
        if queries:
            scores = result["influence/scores"][:, start : start + len(rows)]
            block |= dict(zip(queries, scores, strict=True))
        if top:
            block["rank"] = np.array([top.get(row, {}).get("rank", np.nan) for row in rows], float)
            for key in ("label", "prediction"):
                block[key] = _column(key, [top.get(row, {}).get(key) for row in rows])
        start += len(rows)
        yield block


def _of_attributions(result: Stored) -> Iterator[Block]:
    """A column for each feature; or for a lone text, a row for each word."""
    columns, found, samples = _of_examples(result), attributions(result), Samples(result)
    if len(found) == 1 and is_sequence(found[0]) and (words := words_of(result, found[0])):
        return _of_words(result, columns, found[0], words)
    kept = {s.entry["name"]: s.entry for row in samples.rows[:1] for s in samples.inputs(row)}
    for entry in found:
        if math.prod(shape := tuple(entry["shape"][1:])) <= _MOST_FEATURES and len(shape) < 2:
            columns[entry["path"]] = feature_names(kept.get(entry["name"], entry), shape)
    return _by_rows(result, columns)


def _of_words(
    result: Stored, columns: dict[str, list[str]], entry: Entry, path: str
) -> Iterator[Block]:
    start = 0
    for block in _by_rows(result, columns):
        part = slice(start, start := start + len(block["index"]))
        words, scores = (
            result[p][part].reshape(len(block["index"]), -1) for p in (path, entry["path"])
        )
        rows, places = np.nonzero(words != "")
        own = {"position": places, "word": words[rows, places], "score": scores[rows, places]}
        yield {heading: values[rows] for heading, values in block.items()} | own


def _of_pairs(result: Stored) -> Iterator[Block]:
    names, (first, second) = result["groups/name"][:], pairs(result)
    paths = {"cosine": "groups/cosine"} | {e["name"]: e["path"] for e in entries(result, "cosine")}
    cosines = {heading: result[path][:][first, second] for heading, path in paths.items()}
    yield {"first": names[first], "second": names[second], **cosines}


def _of_records(records: list[Entry], keys: Sequence[str]) -> Iterator[Block]:
    yield {key.removeprefix("source_"): _column(key, [r.get(key) for r in records]) for key in keys}


def _column(key: str, values: list[object]) -> np.ndarray:
    if key in ("norm", "snr", "trace", "standard_error"):
        return np.array(values, float)
    if key.endswith("shape"):
        return np.array([shape_text(value) for value in values], object)  # type: ignore[arg-type]
    joined = [", ".join(map(value_text, v)) if isinstance(v, list) else v for v in values]
    return np.array(joined, object)
