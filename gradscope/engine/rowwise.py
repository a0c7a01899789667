"""Gradients of a true batch of one: the reference for every shortcut, and the fallback."""

from typing import Any

import tensorflow as tf

from gradscope.engine import sites as places
from gradscope.engine.forward import forward
from gradscope.engine.graphs import Tensors, Traced, handle_of
from gradscope.engine.objectives import Objective
from gradscope.engine.reasons import why_none
from gradscope.engine.request import Request
from gradscope.store import Key


class OneRow:
    """Every result has a leading axis of 1. A weight's gradient is under ("weight", name)."""

    def __init__(self, objective: Objective, request: Request, like: Tensors) -> None:
        self.objective, self.request = objective, request
        self.missing: dict[Key, str] = {}
        self.notes: dict[Key, str] = {}
        self.shapes: dict[Key, tuple[int | None, ...]] = {}  # of one row's result
        self.sparse: set[str] = set()  # weights whose gradient comes as IndexedSlices
        self.traced = Traced(self._trace, like, rows=1)

    def mapped(self, feed: Tensors, vectorized: bool) -> Tensors:
        """The results for a batch, inside a graph."""

        def one(row: list[Any]) -> list[Any]:
            return [value[0] for value in self.traced.function(*(value[None] for value in row))]

        rows = list(feed.values())
        if vectorized:
            results = tf.vectorized_map(one, rows, warn=False)
        else:
            dtypes = [output.dtype for output in self.traced.function.structured_outputs]
            results = tf.map_fn(one, rows, fn_output_signature=dtypes, parallel_iterations=4)
        return {
            key: tf.ensure_shape(value, (None, *self.shapes[key]))
            for key, value in zip(self.traced.keys, results, strict=True)
        }

    def _trace(self, feed: Tensors) -> Tensors:
        objective, request = self.objective, self.request
        subject = objective.subject
        with forward(subject, feed, places.taps_for(objective, request, feed)) as run:
            values = objective.values(run)
            sites = places.find_sites(run, objective, request, values)
            results = places.read_values(run, objective, request, sites)
        results["examples", "loss"] = total = tf.add_n(list(values.values()))
        handles: Tensors = {
            ("weight", name): handle_of(subject.names.weights[name].variable)
            for name in request.weights
        }
        for key, gradient in places.differentiate(run, values, sites, handles).items():
            name, _, layer = key[1].rpartition("@") if len(values) > 1 else (key[1], "", "")
            site = sites.get((key[0], name), places.Site([handles.get(key)]))
            if gradient is None:
                self.missing[key] = site.reason or why_none(
                    run, site.tensors, values.get(layer, total)
                )
                continue
            if site.note:
                self.notes[key] = site.note
            if isinstance(gradient, tf.IndexedSlices):
                self.sparse.add(name)
            results[key] = tf.cast(tf.convert_to_tensor(gradient), subject.dtype)
        return self._as_rows(results)

    def _as_rows(self, results: Tensors) -> Tensors:
        rows = {}
        for key, value in results.items():
            if key[0] == "weight":
                value = tf.reshape(value, (1, *self.objective.subject.names.weights[key[1]].shape))
            elif value.shape[:1] != [1] and value.shape[:1].as_list() != [None]:
                value = value[None]  # the layer sees a row as several, or has no row axis
            if self.objective.survey.pads_to_batch and not value.shape[1:].is_fully_defined():
                self.missing[key] = (
                    "its shape differs from row to row; give the tokeniser a fixed "
                    "output_sequence_length"
                )
                continue
            self.shapes[key] = tuple(value.shape[1:])
            rows[key] = value
        return rows
