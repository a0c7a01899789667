"""Grad-CAM (Selvaraju et al., 2017)."""

import numpy as np

from gradscope.analysis.at_sites import AtSites
from gradscope.analysis.attribution import feature_maps
from gradscope.analysis.attribution.baseline import start_of
from gradscope.analysis.attribution.deletion import Deletion
from gradscope.analysis.attribution.moved import REQUEST, Mover, padding_of
from gradscope.analysis.attribution.padding import Padding
from gradscope.analysis.words import vocabularies
from gradscope.base.errors import GradscopeError, listing
from gradscope.base.messages import Message
from gradscope.base.options import Patterns
from gradscope.data import Batch
from gradscope.engine import graphs
from gradscope.engine.program import Program
from gradscope.engine.request import Place, Request, Results
from gradscope.engine.trace.channels import channels_first
from gradscope.engine.trace.objectives import Loss
from gradscope.models.patterns import choose_layers
from gradscope.run.job import Arrays, BatchResult
from gradscope.run.programs import as_arrays, missing_sites, site_shapes
from gradscope.run.reducers import Totals
from gradscope.run.setup import Setup
from gradscope.store import Writer


class GradCam(AtSites):
    command = "intermediate"
    cheaper = Message(
        "Choose fewer layers with {--layer=}, or fewer rows with {--slice=} or {--sample=}."
    )

    def __init__(
        self,
        setup: Setup,
        layer: Patterns,
        pre_activation: bool,
        activations: bool,
        method: str,
        check: bool = False,
        baseline: object = None,
    ) -> None:
        super().__init__(setup)
        names, objective = self.engine.names, self.engine.objective
        layers, self._why = choose_layers(names, layer), ""
        if not layer:
            chosen, why = feature_maps.chosen_layer(objective)
            layers, self._why = [chosen], f" ({why})"
        self.program = setup.program(
            Request(layers=tuple(layers), pre_activation=pre_activation, values=True)
        )
        self._padding = Padding(self.engine, self.program)
        self._stored = ("intermediate", "activation") if activations else ("intermediate",)
        # A loss falls as the evidence for the label grows.
        self._sign = -1 if isinstance(objective, Loss) else 1
        shapes = site_shapes(self.program).items()
        self._mapped = [p for p, shape in shapes if shape.rank > 1 and ".cell" not in p.name]
        if not self._mapped:
            reasons = list(missing_sites(self.program).values())
            why = f"no gradient ({reasons[0]})" if reasons else "no positions to draw a map over"
            raise GradscopeError(
                Message("{--gradcam} needs a feature map, but {} has {}.\n", listing(layers), why)
                + Message("Choose a layer before the pooling or flattening with {--layer=}.")
            )
        mapped, run = {place.name for place in self._mapped}, self.engine.structure.run
        self._grids = {name: feature_maps.grid_of(run, name) for name in mapped}
        outputs = {name: feature_maps.call_of(run, name).outputs[0] for name in mapped}
        self._first = {name: channels_first(run, output) for name, output in outputs.items()}
        self._vocabularies = (
            vocabularies(setup) if any(x.shape.rank == 3 for x in outputs.values()) else {}
        )
        self._vocabularies = self._vocabularies if len(self._vocabularies) == 1 else {}
        self._at_inputs = setup.program(REQUEST) if check or self._vocabularies else None
        self._picked = {name: feature_maps.zero_means_unread(objective, name) for name in mapped}
        self._deletion: Deletion | None = None
        if check and self._at_inputs:
            self._prepare_check(self._at_inputs, baseline)

    def _prepare_check(self, program: Program, baseline: object) -> None:
        place, *others = self._mapped
        if others:
            raise GradscopeError.of(
                "{--check} judges one map, and there are {}.\nName one with {--layer=}.",
                listing(place.label for place in self._mapped),
            )
        setup, run = self.setup, self.engine.structure.run
        self._mover = Mover(setup, program, padding_of(setup, program), self.batch_size)
        self._deletion = Deletion(self._mover, start_of(self._mover, baseline), self._sign)
        axes = 2 if self._grids[place.name] else site_shapes(self.program)[place].rank - 1
        before = graphs.upstream(feature_maps.call_of(run, place.name).outputs[:1])
        inputs = zip(self.engine.signature.inputs, run.feed.x, strict=True)
        feeding = {port.name for port, x in inputs if x.op in before}
        sites = [
            site
            for site, shape in self._deletion.shapes().items()
            if site in feeding - {*self._mover.padding.mask_inputs}
            and len(shape) in (axes, max(axes, 2))
        ]
        if len(sites) != 1:
            raise GradscopeError.of(
                "{--check} cannot tell which input the map at {} lies over.\n"
                "Choose another {--layer=}, or check the method of: gradscope input",
                place.name,
            )
        [self._site] = sites

    def tensors(self, batch: Batch, out: BatchResult, results: Results) -> Arrays:
        found = super().tensors(batch, out, results)
        stored = {key: values for key, values in found.items() if key[0] in self._stored}
        reals = self._padding.real(batch)
        at_inputs = as_arrays(self._at_inputs(self.engine.feed(batch))) if self._at_inputs else None
        for place in self._mapped:
            real = reals[place._replace(of="")]
            stored["gradcam", place.label] = maps = self._maps(place, results, real)
            if maps.ndim == 2 and not self._first[place.name]:
                out.rows["real", place.label] = np.asarray(real.any(axis=-1))
            for site, vocabulary in self._vocabularies.items():
                if at_inputs and (ids := at_inputs.ids[Place("input", site)]).shape == maps.shape:
                    out.rows["words", place.label] = vocabulary.words(ids, batch)
        if self._deletion:
            scores = {self._site: self._deletion.stretched(self._site, maps)}
            self._deletion.measure(self._mover.movable(batch, at_inputs), scores, out)
        return stored

    def _maps(self, place: Place, results: Results, real: np.ndarray) -> np.ndarray:
        """The channels, weighted by their mean gradients: the positive part, with a peak of 1."""
        given = results.values[place._replace(of="")], self._sign * results.sites[place]
        channels = 1 if self._first[place.name] else -1
        activation, gradient = (np.moveaxis(np.where(real, x, 0), channels, -1) for x in given)
        # The peak divides the count out.
        weights = gradient.sum(tuple(range(1, gradient.ndim - 1)), dtype=np.float64)
        heat = np.maximum(np.einsum("n...c,nc->n...", activation, weights), 0)
        if self._picked[place.name]:
            heat = np.where(gradient.any(axis=-1), heat, 0)
        heat = grid.of(heat) if (grid := self._grids[place.name]) else heat
        peak = heat.max(tuple(range(1, heat.ndim)), keepdims=True)
        return np.asarray(heat / np.where(peak == 0, 1, peak))

    def finish(self, writer: Writer, totals: Totals) -> None:
        super().finish(writer, totals)
        self.keep_first_rows(writer)
        names = [place.label for place in self._mapped]
        what = f"raise the objective, {self.engine.objective.description}"
        if self._sign < 0:
            what = "lower the loss: the evidence for the label"
        writer.note(f"Grad-CAM at {listing(names)}{self._why} marks the places that {what}.")
        for name in names:
            if blank := int(totals["gradcam", name].zero_rows):
                writer.note(
                    f"{blank:,} of the maps at {name} {'is' if blank == 1 else 'are'} all zero: "
                    "no place there counts in favour."
                )
        objective, outputs = self.engine.objective, self.engine.signature.outputs
        scored = None if objective.scored is None else outputs[objective.scored]
        is_dense = scored and len(scored.shape) > 2 and 1 not in scored.shape
        if is_dense and self.setup.options["against"] is None:
            writer.warn(
                "A class's score may be high where another's is higher still, so in a segmentation "
                "the map may cover the background. Subtract the background's class, as in "
                + Message("{--of class:1} {--against 0}.")
            )
        if self._deletion:
            self._deletion.finish(writer, totals)
