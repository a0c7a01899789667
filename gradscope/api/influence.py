"""The declaration of `influence`."""

import os
from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.errors import GradscopeError
from gradscope.base.options import Count, File, Flag, Influence, Keys, Model, Options, Rows, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """The training examples that most help and hurt each query.

A score is positive where a small step on the example lowers the query's loss. --method ekfac
divides that step by the curvature, which orders the examples more as retraining would.
DATA is the training data. Writes <model>.influence.h5.

\b
Examples:
  gradscope influence model.keras train.npz --query test.npz --query-slice 0:4
  gradscope influence --query test.npz --checkpoints 'run/*.weights.h5'
  gradscope influence --query test.npz --method ekfac --factors train.factors
"""

Damping = Annotated[float | None, Flag("NUMBER", above=0)]


def check_damping(method: str, damping: float | None) -> None:
    if method == "dot" and damping is not None:
        raise GradscopeError.of("{--damping=} needs {--method ekfac} or {--method cg}.")


def _existing(path: str) -> str:
    if not os.path.exists(path):
        raise ValueError(f"{path!r} does not exist.")
    return path


@command("influence", ("Analyses", 7), HELP)
def influence(
    model: Model,
    data: object,
    query: Annotated[object, Flag("DATA", required=True, read=_existing)] = None,
    *,
    query_slice: Annotated[str | slice | None, Flag("START:STOP[:STEP]")] = None,
    query_rows: Annotated[Rows | None, Flag("R,R,...|wrong")] = None,
    query_split: Annotated[str | None, Flag("NAME")] = None,
    query_x: Annotated[Keys | None, Flag("KEY", repeats=True)] = None,
    query_y: Annotated[Keys | None, Flag("KEY", repeats=True)] = None,
    top: Annotated[int, Count] = 5,
    weights: Weights = None,
    method: Influence = "dot",
    damping: Damping = None,
    factors: Annotated[File | None, Flag("FILE")] = None,
    checkpoints: Annotated[Keys | None, Flag("GLOB")] = None,
    project: Annotated[int | None, Count] = None,
    **options: Unpack[Options],
) -> "Result":
    """`result["scores"][q, i]` is positive where a step on example i lowers query q's loss.

    `result.records["queries"]` lists the examples that most help and hurt each query.
    `query` may be live data, and `checkpoints` a list of files.

    Args:
        query: The examples to explain, with their labels. Read as DATA is.
        query_slice: Use these rows of the query.
        query_rows: As --rows, for the query.
        query_split: As --split, for the query.
        query_x: As --x, for the query.
        query_y: As --y, for the query.
        top: Examples to list on each side. Default: 5.
        method: Plain inner products (default), or those divided by the curvature, which EK-FAC
            approximates and conjugate gradients solve for.
        damping: Added to the curvature's eigenvalues. Default: twice their mean.
        factors: Write EK-FAC's factors to this file, or read them if it exists, which saves two
            of the three passes.
        checkpoints: Sum over these saved models or weights files (TracIn). Put the pattern in
            quotes.
        project: Compare random projections to K numbers: approximate, and faster for many queries.
    """
    if query is None:
        raise GradscopeError("there is no query. Give the rows to explain as query=(x, y).")
    check_damping(method, damping)
    if method != "dot" and project:
        raise GradscopeError.of(
            "{--project=} cannot be used with {--method {}}. Leave it out.", method
        )
    if factors is not None and method != "ekfac":
        raise GradscopeError.of("{--factors=} needs {--method ekfac}.")
    if not isinstance(factors, str | os.PathLike | None):
        raise GradscopeError.of("{--factors=} takes the name of a file, not {!r}.", factors)
    from gradscope.analysis.influence import influence as job
    from gradscope.analysis.influence.factors import FactorsFile
    from gradscope.analysis.influence.scoring import with_checkpoints

    if factors is not None:
        FactorsFile(factors).check(options.get("output"))
    model, checkpoints = with_checkpoints(model, checkpoints)
    return carry_out(influence, job.Influence, locals())
