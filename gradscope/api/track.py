"""The declaration of `track`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.errors import GradscopeError
from gradscope.base.options import Flag, Keys, Model, Of, Options, Reduction, Weights

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Gradients over training steps, or over checkpoints.

Shows how each weight's gradient norm changes. MODEL is never changed. Writes <model>.track.h5.

\b
Examples:
  gradscope track model.keras data.npz --steps 10
  gradscope track model.keras data.npz --checkpoints 'run/*.weights.h5'
"""


@command("track", ("Analyses", 3), HELP, in_one_go=True)
def track(
    model: Model,
    data: object,
    *,
    steps: Annotated[int | None, Flag("K", least=0)] = None,
    checkpoints: Annotated[Keys | None, Flag("GLOB", repeats=True)] = None,
    learning_rate: Annotated[float | None, Flag("R", above=0)] = None,
    keep_gradients: bool = False,
    weights: Weights = None,
    reduction: Reduction = "mean",
    **options: Unpack[Options],
) -> "Result":
    """The aggregate gradient before and after each of some `steps`, or at each checkpoint.

    A step is `train_on_batch` on all the rows, with the model's own optimiser and its state. The
    work is done on a copy, so a live model is not changed.
    `checkpoints` may be a list of files.

    Args:
        steps: Train a copy for K steps with the model's own optimiser, each on the whole slice.
        checkpoints: Saved models or weights files, taken in natural order. Quote it. Repeatable.
        learning_rate: Step with this rate in place of the optimiser's.
        keep_gradients: Store the gradients, not only statistics.
        reduction: As in aggregate. Default: mean.
    """
    if (steps is None) == (checkpoints is None):
        raise GradscopeError.of("give either {--steps K} or {--checkpoints GLOB}.")
    if steps and not Of(options.get("of") or "loss").is_loss:
        raise GradscopeError.of(
            "{--steps=} follows the loss. Leave out {--of=}, or use {--checkpoints=}."
        )
    if learning_rate and not steps:
        raise GradscopeError.of("{--learning-rate=} is for {--steps=}.")
    from gradscope.analysis.training.track import compute

    return carry_out(track, compute, locals())
