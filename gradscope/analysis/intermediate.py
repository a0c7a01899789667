"""`intermediate`: each row's gradient at the output of a layer."""

from gradscope.analysis.at_sites import AtSites
from gradscope.analysis.attribution.gradcam import GradCam
from gradscope.base.errors import GradscopeError
from gradscope.base.options import Model, Options, Patterns
from gradscope.engine.request import Request
from gradscope.models.patterns import choose_layers
from gradscope.run.driver import run
from gradscope.run.setup import Setup
from gradscope.store import Stored


def compute(
    model: Model,
    data: object,
    options: Options,
    gradcam: bool,
    check: bool,
    baseline: object,
    **arguments: object,
) -> Stored:
    if check and not gradcam:
        raise GradscopeError.of("{--check} judges a map.\nAdd {--gradcam}, or leave it out.")
    if baseline is not None and not check:
        raise GradscopeError.of("{--baseline=} serves a check.\nAdd {--check}, or leave it out.")
    if not gradcam:
        return run(Intermediate, model, data, arguments, options)
    arguments |= {"check": True, "baseline": baseline} if check else {}
    return run(GradCam, model, data, arguments | {"method": "gradcam"}, options)


class Intermediate(AtSites):
    command = "intermediate"
    cheaper = GradCam.cheaper
    stores_classes, ignores = False, (*AtSites.ignores, "vocabulary")

    def __init__(
        self, setup: Setup, layer: Patterns, pre_activation: bool, activations: bool
    ) -> None:
        super().__init__(setup)
        layers = tuple(choose_layers(self.engine.names, layer))
        request = Request(layers=layers, pre_activation=pre_activation, values=activations)
        self.program = setup.program(request)
