"""What a result says about the batch size and about clipping."""

import math
from collections.abc import Iterator

from gradscope.base.text import number
from gradscope.store import Stored


def tuning_lines(result: Stored) -> Iterator[str]:
    if clipped := result.records.get("clipped"):
        yield (
            f"{clipped['share']:.1%} of the examples were clipped to a norm of {clipped['norm']:g}."
        )
    if found := result.records.get("norm_percentiles"):
        listed = ", ".join(f"{percent}% {number(norm).plain}" for percent, norm in found.items())
        yield f"Percentiles of the examples' norms: {listed}."
    if not math.isnan(scale := result.attrs.get("noise_scale", math.nan)):
        yield _noise(scale, len(result["examples/index"]))


def _noise(scale: float, rows: int) -> str:
    if scale >= rows:
        size = "" if math.isinf(scale) else f" (roughly {scale:,.0f})"
        return (
            f"The gradient noise scale{size} is too large to measure on {rows:,} rows, so it "
            "suggests a batch size above that. At a minimum it has no bound."
        )
    return (
        f"The gradient noise scale is {number(scale).plain}, which suggests a batch size of about "
        f"{2 ** max(0, round(math.log2(scale or 1))):,}: in larger batches, more rows gain little."
    )
