"""The lines that open a report: what each result found."""

from collections.abc import Iterator

import numpy as np

from gradscope.base.errors import listing
from gradscope.base.text import counted
from gradscope.store import Stored
from gradscope.views import flow
from gradscope.views.curvature import eigenvalues, stability
from gradscope.views.examples import Explained, explained, strength
from gradscope.views.groups import conflict
from gradscope.views.history import change
from gradscope.views.markup import digits
from gradscope.views.scores import is_wrong, objective_name, row_title, value_text
from gradscope.views.tuning import tuning_lines


def headline(result: Stored) -> str:
    for describe in (
        _findings,
        _top,
        _influence,
        _attributions,
        _history,
        _curvature,
        _groups,
        _shapes,
        _flow,
    ):
        if said := " ".join(describe(result)):
            return said + f" See its {counted(len(result.warnings), 'warning')}." * bool(
                result.warnings
            )
    return "No gradient."


def _findings(result: Stored) -> Iterator[str]:
    if (found := result.records.get("findings")) is not None:
        serious = [f"{f['code']} in {f['where']}" for f in found if f["severity"] != "note"]
        yield (
            f"{counted(len(serious), 'problem')}: {listing(serious, 4)}."
            if serious
            else "No problems found."
        )


def _top(result: Stored) -> Iterator[str]:
    if top := result.records.get("top"):
        by = result.attrs.get("options", {}).get("by", "score")
        yield f"Highest by {by}: {listing(map(row_title, top[:3]))}."
        if wrong := sum(map(is_wrong, top)):
            yield f"The model disagrees with the label of {wrong} of the top {len(top)}."


def _influence(result: Stored) -> Iterator[str]:
    for query in result.records.get("queries", [])[:2]:
        sides = [
            f"{row_title(query[side][0])} {side} most" for side in ("helps", "hurts") if query[side]
        ]
        yield f"For {row_title(query)}, {' and '.join(sides) or 'nothing helps or hurts'}."


def _attributions(result: Stored) -> Iterator[str]:
    shown = list(explained(result))
    for one in shown[:2]:
        yield _example(one, " for its loss" * (objective_name(result) == "loss"))
    if wrong := sum(is_wrong(one.record) for one in shown) * (len(shown) > 2):
        yield f"The model misclassifies {wrong} of the {len(shown)} examples shown."


def _example(one: Explained, subject: str) -> str:
    record = one.record
    said = row_title(record)
    if record.get("prediction") is not None:
        said += f" is predicted as {value_text(record['prediction'])}"
        said += f", though labelled {value_text(record.get('label'))}" * is_wrong(record)
    scored = sorted(
        [*one.features, *(w for words in one.texts.values() for w in words)], key=strength
    )
    strongest = listing(f"{s.label} ({s.score:+.2g})" for s in scored[:3])
    return f"{said}; the strongest scores{subject} are {strongest}." if strongest else f"{said}."


def _history(result: Stored) -> Iterator[str]:
    for path, name in (("history/loss", "mean loss"), ("history/global_norm", "gradient's norm")):
        if path in result and len(values := np.asarray(result[path], float)) > 1:
            moved = change(values[0], values[-1])
            ends = f"from {digits(values[0])} to {digits(values[-1])}"
            yield f"The {name} went {ends}{moved and f' ({moved})'}."


def _curvature(result: Stored) -> Iterator[str]:
    if "stability" in result.records:
        yield from (eigenvalues(result), stability(result))


def _groups(result: Stored) -> Iterator[str]:
    if "groups/cosine" in result:
        yield conflict(result)


def _shapes(result: Stored) -> Iterator[str]:
    if found := result.records.get("shapes"):
        kinds = [entry["kind"] for entry in found]
        names = {"dense": "dense", "indexed_slices": "IndexedSlices", "none": "None"}
        counts = (f"{kinds.count(kind)} {name}" for kind, name in names.items() if kind in kinds)
        yield f"The gradients of {counted(len(found), 'weight')}: {', '.join(counts)}."


def _flow(result: Stored) -> Iterator[str]:
    rows = flow.flow(result)
    if bad := [row.entry["name"] for row in rows if row.bad]:
        yield f"The gradient is not finite at {listing(bad, 3)}."
    sized = sorted((row.spread[1], row.entry["name"]) for row in rows if row.bad < row.count)
    ends = [f"{digits(size)} at {name}" for size, name in dict.fromkeys(sized[:1] + sized[-1:])]
    if ends:
        what = "median gradient norm" if rows[0].count > 1 else "gradient's norm"
        yield f"The {what} {'runs from' if ends[1:] else 'is'} {' to '.join(ends)}."
    yield from tuning_lines(result)
