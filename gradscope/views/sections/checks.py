"""What --check found, in words."""

from gradscope.base.text import counted
from gradscope.store import Stored
from gradscope.views.drawing.spans import number
from gradscope.views.reading.records import objective_name


def verdict(result: Stored) -> str | None:
    if not (check := result.records.get("check")):
        return None
    if not check["rows"]:
        return "The attribution could not be checked: its scores or the changes are not finite."
    rows = "this row" if check["rows"] == 1 else f"these {check['rows']:,} rows"
    if left_out := len(result["examples/index"]) - check["rows"]:
        rows = (
            f"{counted(check['rows'], 'row')} (without {left_out:,} whose numbers are not finite)"
        )
    if check["better"] is None:
        return (
            f"On {rows}, the attribution is ahead of random, but only more rows can rule out luck."
        )
    return f"On {rows}, the attribution does {'' if check['better'] else 'no '}better than random."


def figures(result: Stored) -> str:
    if not (check := result.records["check"])["rows"]:
        return ""
    own, random = (_change(check[name]) for name in ("deleted_change", "random_change"))
    return (
        f"With the tenth of the features that score highest replaced by {check['baseline']}, the "
        f"{objective_name(result)} {own}{' on average' if check['rows'] > 1 else ''}. With as many "
        f"at random, it {random} on average. The attribution beats {check['beaten']:.0%} of "
        f"{counted(check['rows'] * check['draws'], 'random deletion')}."
    )


def _change(fall: float) -> str:
    return f"{'falls' if fall > 0 else 'rises'} by {number(abs(fall))}" if fall else "stays"
