"""From a batch's factors to the forms that a request asks for."""

import math
from dataclasses import replace

import tensorflow as tf

from gradscope.base import device
from gradscope.engine.factors.norms import norms
from gradscope.engine.factors.projection import project
from gradscope.engine.factors.terms import Gradient, Outer, Scattered
from gradscope.engine.request import Moments, Request, Results

_LEAST_DEFERRED = 8192  # entries of a weight


def reduced(rows: Results, request: Request, seed: int, defer: bool) -> Results:
    """With `defer`, a large full gradient stays in `gradients`, for assembly.py to expand."""
    forms, dtype, projections = request.forms, rows.loss.dtype, []
    rows = rows if rows.clip is None else _clipped(rows)
    results = replace(rows, gradients={}, per_example={}, factors={}, norms={}, sums={}, moments={})
    for name, gradient in rows.gradients.items():
        if "sum" in forms:
            results.sums[name] = gradient.total()
        if forms <= {"sum"} and not request.project:
            continue
        gradient = gradient.simplified(factored="kronecker" in forms)
        if factors := _factors(gradient, request):
            results.factors[name] = factors
        elif "full" in forms and defer and (deferred := _deferred(gradient)):
            results.gradients[name] = deferred
        elif forms & {"full", "compact", "inner", "kronecker"}:
            results.per_example[name] = gradient.dense()
        if "norms" in forms:
            results.norms[name] = tf.cast(norms(gradient), dtype)
        if "moments" in forms:
            results.moments[name] = _moments(gradient)
        if request.project:
            projections.append(project(gradient, request.project, seed, name))
    return replace(results, projected=tf.add_n(projections) if projections else None)


def _clipped(rows: Results) -> Results:
    gradients = {name: gradient.simplified() for name, gradient in rows.gradients.items()}
    most = tf.cast(rows.clip, tf.float64)
    size = tf.sqrt(sum((norms(gradient) ** 2 for gradient in gradients.values()), 0 * most))
    scale = tf.where(size <= most, tf.ones_like(most), most / size)
    return replace(
        rows, gradients={n: g.scaled(scale) for n, g in gradients.items()}, clip=size > most
    )


def _factors(gradient: Gradient, request: Request) -> Outer | Scattered | None:
    match gradient.terms:
        case (Scattered() as table,) if table.size != gradient.shape[0]:
            return None
        case (Outer() | Scattered() as term,) if "kronecker" in request.forms:
            return term.merged() if isinstance(term, Scattered) else term
        case (Outer() | Scattered() as term,) if "compact" in request.forms and term.is_small:
            return term
        case (Scattered() as table,) if "inner" in request.forms and table.is_small:
            return table.merged()
        case (Outer() as outer,) if "inner" in request.forms:
            positions, inputs, outputs = outer.sizes
            return outer if positions**2 * (inputs + outputs) < inputs * outputs else None
    return None


def _deferred(gradient: Gradient) -> Gradient | None:
    match gradient.terms:
        case (Scattered() as table,):
            return replace(gradient, terms=(table.merged(),))
        case (Outer() as outer,) if outer.sizes[0] == 1:
            large = math.prod(gradient.shape) >= _LEAST_DEFERRED
            return gradient if large and not device.has_onednn() else None  # it reuses memory
    return None


def _moments(gradient: Gradient) -> Moments:
    match gradient.terms:
        case (Scattered() as table,):
            return _table_moments(table.merged())
        case (Outer() as outer,) if outer.sizes[0] == 1 and outer.left.dtype == tf.float32:
            # Float64 has the digits to spare for the difference of these two sums.
            left, right = tf.cast(outer.left, tf.float64), tf.cast(outer.right, tf.float64)
            count = tf.cast(tf.shape(left)[0], tf.float64)
            total, squares = Outer(left, right).total(), Outer(left**2, right**2).total()
            deviations = squares - total**2 / count
            deviations = tf.where(deviations < 1e-14 * squares, tf.zeros_like(total), deviations)
            return Moments(count, *(tf.reshape(x, gradient.shape) for x in (total, deviations)))
    dense = gradient.dense()
    distances = tf.math.squared_difference(dense, tf.reduce_mean(dense, axis=0))
    count = tf.cast(tf.shape(dense)[0], tf.float64)
    return Moments(count, tf.reduce_sum(dense, axis=0), tf.reduce_sum(distances, axis=0))


def _table_moments(table: Scattered) -> Moments:
    touched = tf.where(table.ids >= 0)
    values = tf.cast(tf.gather_nd(table.values, touched), tf.float64)
    ids, places, counts = tf.unique_with_counts(tf.gather_nd(table.ids, touched))
    count = tf.cast(counts, tf.float64)[:, None]
    total = tf.math.unsorted_segment_sum(values, places, tf.size(ids))
    distances = tf.math.squared_difference(values, tf.gather(total / count, places))
    return Moments(count, total, tf.math.unsorted_segment_sum(distances, places, tf.size(ids)), ids)
