"""The declaration of `intermediate`."""

from typing import TYPE_CHECKING, Annotated, Unpack

from gradscope.api.declaring import carry_out, command
from gradscope.base.options import Baseline, Flag, Model, Options, Patterns

if TYPE_CHECKING:
    from gradscope.api.result import Result

HELP = """Each example's gradient at the layers' outputs.

Writes <model>.intermediate.h5.

\b
Examples:
  gradscope intermediate --layer dense1
  gradscope intermediate --gradcam
"""


@command("intermediate", ("Gradients", 3), HELP)
def intermediate(
    model: Model,
    data: object,
    *,
    layer: Annotated[Patterns, Flag("PATTERN", repeats=True)] = None,
    pre_activation: bool = False,
    activations: bool = False,
    gradcam: bool = False,
    check: bool = False,
    baseline: Baseline = None,
    **options: Unpack[Options],
) -> "Result":
    """Row i is the gradient of example i's loss at the layer's output for that example.

    Args:
        layer: A layer (dense1, base.conv1), a glob or 'last'. Repeatable. Default: all.
        pre_activation: Look before the layer's own activation.
        activations: Also store the layers' outputs.
        gradcam: Also store Grad-CAM maps. The defaults become --of class:predicted and a late
            layer whose positions the objective reads.
        check: Delete the tenth of the input where the map is highest, and compare the change in
            the objective with that of a random deletion.
        baseline: What a check puts in place of a feature, as in the command input. Default: zeros.
    """
    from gradscope.analysis.intermediate import compute

    if gradcam:
        options["of"] = options.get("of") or "class:predicted"
    return carry_out(intermediate, compute, locals())
