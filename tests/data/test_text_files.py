"""What reading tables and files of names means for a whole run."""

import keras
import numpy as np
import pandas as pd
import pytest

import gradscope
from tests.data.support import X


def test_a_querys_columns_go_by_name_under_a_pattern():
    inputs = [keras.Input((1,), name=name) for name in ("left", "right")]
    model = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Concatenate()(inputs)))
    model.compile(loss="mse")
    train = pd.DataFrame(X, columns=["f1", "f2", "t1", "t2"])
    x, y = X[:, :2], X[:, 2:]
    errors = np.asarray(model([x[:, :1], x[:, 1:]])) - y
    want = (errors @ errors.T) * (x @ x.T + 1)
    for own in ({}, {"query_x": "f*", "query_y": "t*"}):
        result = gradscope.influence(model, train, train.iloc[:, ::-1], x="f*", y="t*", **own)
        np.testing.assert_allclose(result["scores"], want, rtol=1e-4, atol=1e-4)


def test_words_keep_their_letters_and_their_ids(tmp_path):
    stack = [keras.layers.Embedding(3, 2), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,), dtype="int32", name="ids"), *stack])
    path, ids = tmp_path / "words.txt", np.array([[2, 1]])
    options = {"of": "output", "vocabulary": path, "encoding": "cp1251"}
    path.write_text("\nда\nнет\n\n", "cp1251")
    result = gradscope.input_gradients(model, ids, **options)
    assert list(result["words/ids"][0]) == ["нет", "да"] and not result.warnings
    path.write_text("\nда\n\nнет\n", "cp1251")
    with pytest.raises(gradscope.GradscopeError, match=r"line 3 .* is empty"):
        gradscope.input_gradients(model, ids, **options)
