"""`intermediate`: each row's gradient at the output of a layer, and Grad-CAM maps."""

from gradscope.analysis.at_sites import AtSites
from gradscope.analysis.attribution.gradcam import channels_first, class_map, last_feature_map
from gradscope.analysis.attribution.padding import Padding
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.options import Model, Options, Patterns
from gradscope.data import Batch
from gradscope.engine.request import Request, Results
from gradscope.engine.trace.objectives import Loss
from gradscope.models.patterns import choose_layers
from gradscope.run.driver import run
from gradscope.run.job import Arrays, BatchResult
from gradscope.run.programs import missing_sites, site_shapes
from gradscope.run.reducers import Totals
from gradscope.run.setup import Setup
from gradscope.store import Stored, Writer


def compute(
    model: Model, data: object, options: Options, gradcam: bool, **arguments: object
) -> Stored:
    if gradcam:
        return run(GradCam, model, data, arguments | {"method": "gradcam"}, options)
    return run(Intermediate, model, data, arguments, options)


class Intermediate(AtSites):
    command = "intermediate"
    cheaper = Message(
        "Choose fewer layers with {--layer=}, or fewer rows with {--slice=} or {--sample=}."
    )
    stores_classes = False

    def __init__(
        self, setup: Setup, layer: Patterns, pre_activation: bool, activations: bool
    ) -> None:
        super().__init__(setup)
        layers = tuple(choose_layers(self.engine.names, layer))
        request = Request(layers=layers, pre_activation=pre_activation, values=activations)
        self.program = setup.program(request)


class GradCam(AtSites):
    command, cheaper = Intermediate.command, Intermediate.cheaper

    def __init__(
        self, setup: Setup, layer: Patterns, pre_activation: bool, activations: bool, method: str
    ) -> None:
        super().__init__(setup)
        names = self.engine.names
        layers = choose_layers(names, layer)
        layers = layers if layer else [last_feature_map(self.engine.structure)]
        self.program = setup.program(
            Request(layers=tuple(layers), pre_activation=pre_activation, values=True)
        )
        self._padding = Padding(self.engine, self.program)
        self._stored = ("intermediate", "activation") if activations else ("intermediate",)
        self._chosen_for_user = not layer
        # A loss falls as the evidence for the label grows.
        self._sign = -1 if isinstance(self.engine.objective, Loss) else 1
        self._mapped = {
            place: channels_first(names, place.name)
            for place, shape in site_shapes(self.program).items()
            if shape.rank > 1 and ".cell" not in place.name
        }
        if not self._mapped:
            reasons = list(missing_sites(self.program).values())
            why = f"no gradient ({reasons[0]})" if reasons else "no positions to draw a map over"
            raise GradscopeError(
                Message("{--gradcam} needs a feature map, but {} has {}.\n", listing(layers), why)
                + Message("Choose a layer before the pooling or flattening with {--layer=}.")
            )

    def tensors(self, batch: Batch, out: BatchResult, results: Results) -> Arrays:
        found = super().tensors(batch, out, results)
        stored = {key: values for key, values in found.items() if key[0] in self._stored}
        real = self._padding.real(batch)
        for place, first in self._mapped.items():
            layer, gradient = place._replace(of=""), self._sign * results.sites[place]
            stored["gradcam", place.label] = class_map(
                results.values[layer], gradient, first, real[layer]
            )
        return stored

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        self.keep_first_rows(writer)
        names = [place.label for place in self._mapped]
        where = listing(names) + (" (the last feature map)" if self._chosen_for_user else "")
        what = f"raise the objective, {self.engine.objective.description}"
        if self._sign < 0:
            what = "lower the loss: the evidence for the label"
        writer.note(f"Grad-CAM at {where} marks, from 0 to 1, the places that {what}.")
        for name in names:
            if blank := int(totals["gradcam", name].zero_rows):
                writer.note(
                    f"{blank:,} of the maps at {name} {'is' if blank == 1 else 'are'} all zero: "
                    "no place there counts in favour."
                )
