"""A config that asks for more memory than there is."""

import json

import h5py
import keras
import pytest
import tf_keras

from gradscope.base.errors import GradscopeError
from tests.models.helpers import assert_same, members, opened, save, small, write_archive

HUGE = 10**13


@pytest.mark.parametrize(("lib", "name"), [(keras, "m.keras"), (tf_keras, "m.h5")])
@pytest.mark.parametrize(
    ("layer", "size", "message"),
    [
        (lambda L: L.Dense(77), HUGE, rf"weight of shape \(3, {HUGE}\).*120 TB.*is free"),
        (lambda L: L.Embedding(77, 2), HUGE, rf"weight of shape \({HUGE}, 2\).*80 TB"),
        (lambda L: L.RepeatVector(77), HUGE, rf"output of shape \(None, {HUGE}, 3\).*120 TB"),
        (lambda L: L.Dense(77), 30_000_000, r"360 MB of weights, but only [\d.]+ kB were saved"),
        (None, HUGE, rf"input of shape \(None, {HUGE}\).*40 TB"),
    ],
)
def test_it_is_refused_with_its_sizes(lib, name, layer, size, message, tmp_path):
    layers = (
        [lib.Input((3,)), layer(lib.layers)] if layer else [lib.Input((77,)), lib.layers.ReLU()]
    )
    path = save(lib.Sequential(layers), tmp_path / name)

    def grown(text):
        return json.dumps(json.loads(text, parse_int=lambda n: size if n == "77" else int(n)))

    if lib is keras:
        write_archive(path, members(path) | {"config.json": grown(members(path)["config.json"])})
    else:
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = grown(file.attrs["model_config"])
    with pytest.raises(GradscopeError, match=message):
        opened(path)


def test_code_may_build_more_than_it_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr("gradscope.models.loading.memory._ALWAYS_FITS", 1)
    (code := tmp_path / "mine.py").write_text(
        "import keras\n"
        "from tests.models.helpers import small\n"
        "def make():\n"
        "    keras.layers.Dense(1000, kernel_initializer='zeros').build((None, 1000))\n"
        "    return small(keras)\n"
    )
    model = small(keras)
    model.save_weights(path := tmp_path / "m.weights.h5")
    assert_same(opened(path, code=f"{code}:make").model, model)
