"""Small signatures and arrays that the data tests share."""

import numpy as np

from gradscope.data import DataOptions, Input, Output, Signature, open_source

X = np.arange(12 * 4, dtype=np.float32).reshape(12, 4) / 8
Y = np.arange(12) % 3


def signature(shape=(4,), dtype="float32", out=(3,), loss="sparse", labels="required", **more):
    return Signature((Input("in", shape, dtype, **more),), (Output("out", out, loss),), labels)


def bound(data, sig=None, **options):
    source = open_source(data, DataOptions(**options))
    try:
        return source.bind(sig or signature())
    except BaseException:
        source.close()
        raise


def whole(data, sig=None, **options):
    """All the chosen rows as one batch, and the closed Data for its notes."""
    opened = bound(data, sig, **options)
    try:
        return opened.read(0, len(opened)), opened
    finally:
        opened.close()


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    assert np.shape(actual) == np.shape(expected)
