import errno
import os
import resource
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import gradscope
from gradscope import GradscopeError
from gradscope.base.progress import Reporter
from gradscope.data.batches import Adapter
from tests import oracle
from tests.building import floats
from tests.run.support import Watcher, assert_same, interrupt, save_problem, start, wait_until

FILES = "model.keras", "data.npz"
PARTIAL = Path(".out.h5.partial")


def interrupted(function, after=200, files=FILES, **options):
    with pytest.raises(KeyboardInterrupt):
        watcher = Watcher({after: interrupt})
        function(*files, output="out.h5", batch_size=100, progress=watcher, **options)


def resumed(function, files=FILES, **options):
    watcher = Watcher()
    options = {"batch_size": 100, "progress": watcher, **options}
    return function(*files, output="out.h5", resume=True, **options), watcher.resumed


@pytest.mark.slow
def test_a_process_killed_again_and_again_gives_the_unbroken_result(tmp_path):
    save_problem(tmp_path, 4000)
    expected = gradscope.per_example(*FILES, batch_size=2, output="unbroken.h5")
    gradscope.per_example(*FILES, slice="0:4", output="out.h5").close()
    earlier = Path("out.h5").read_bytes()
    command = "per-example", *FILES, "--batch-size=2", "-o", "out.h5"

    def size():
        return (PARTIAL / "data").stat().st_size

    def ends(process, status):
        errors = process.communicate()[1]
        assert process.returncode == status, errors
        assert "Traceback" not in errors and Path("out.h5").read_bytes() == earlier
        return errors

    process = start(*command, "--resume")  # with nothing to resume yet
    wait_until((PARTIAL / "checkpoint").exists, process)
    process.kill()
    ends(process, -signal.SIGKILL)

    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]:
        goal, process = size() + 2000, start(*command, "--resume")
        wait_until(lambda goal=goal: size() > goal, process)
        process.send_signal(number)
        assert "resuming after" in ends(process, status)

    limit = (size() + 2001,) * 2  # ends in the middle of a number
    process = start(*command, "--resume")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limit)
    assert "the disk is full" in ends(process, 2)

    result, done = resumed(gradscope.per_example, batch_size=2)
    assert 300 < done < 4000 and not PARTIAL.exists()
    assert_same(result, expected)


@pytest.mark.parametrize(
    ("name", "options", "after"),
    [
        ("aggregate", {"stats": True}, 200),
        ("aggregate", {}, 450),  # after the last batch
        ("per_example", {"store": "compact", "project": 8}, 100),
        ("intermediate", {"activations": True}, 300),
        ("input_gradients", {"method": "smoothgrad", "steps": 2}, 400),
        ("rank", {}, 200),
        ("influence", {"query": "query.npz"}, 200),
        ("aggregate", {"clip": 0.5}, 200),
        ("compare", {}, 200),
    ],
)
def test_each_command_resumes(tmp_path, name, options, after):
    x, y = save_problem(tmp_path, 450)
    np.savez("query.npz", x=x[:2], y=y[:2])
    function = getattr(gradscope, name)
    interrupted(function, after, **options)
    result, done = resumed(function, **options)
    assert done == after
    assert_same(result, function(*FILES, batch_size=100, **options))


@pytest.mark.long
def test_the_passes_of_ekfac_are_not_taken_again(tmp_path):
    class Titled(Watcher, Reporter):
        def begin(self, title, rows):
            self.notes.append(title)
            self.done = -rows

    save_problem(tmp_path, 450)
    options = {"method": "ekfac", "output": "out.h5", "batch_size": 100}
    with pytest.raises(KeyboardInterrupt):
        gradscope.rank(*FILES, progress=(first := Titled({200: interrupt})), **options)
    result = gradscope.rank(*FILES, progress=(second := Titled()), resume=True, **options)
    assert "Eigenvalues" in first.notes and "Eigenvalues" not in second.notes
    assert second.resumed == 200
    assert_same(result, gradscope.rank(*FILES, method="ekfac", batch_size=100))


def test_a_warning_is_given_once_for_its_first_row(tmp_path):
    x, y = save_problem(tmp_path, 1000)
    x[[150, 850], 0] = np.nan
    np.savez("data.npz", x=x, y=y)
    interrupted(gradscope.per_example)
    [warning] = resumed(gradscope.per_example)[0].warnings
    assert "first seen in row 150" in warning


def test_a_failed_read_loses_no_rows(tmp_path, monkeypatch):
    save_problem(tmp_path, 450)
    read = Adapter.read

    def unplugged(self, rows, *arguments):
        if rows[0] == 300:
            raise OSError(errno.EIO, "Input/output error")
        return read(self, rows, *arguments)

    with monkeypatch.context() as patch, pytest.raises(GradscopeError, match="cannot read"):
        patch.setattr(Adapter, "read", unplugged)
        gradscope.aggregate(*FILES, output="out.h5", batch_size=100)
    assert resumed(gradscope.aggregate)[1] == 300


def test_a_change_is_refused_by_name_and_spoils_nothing(tmp_path):
    x, y = save_problem(tmp_path, 450)
    files = "model.keras", (x, y)
    interrupted(gradscope.aggregate, files=files)
    other = x.copy()
    other[-1, -1] += 1
    (tmp_path / "other").mkdir()
    save_problem(tmp_path / "other", 1, seed=1)
    for function, changes, message in [
        (gradscope.aggregate, {"files": ("model.keras", (other, y))}, "the data has changed"),
        (gradscope.aggregate, {"files": ("other/model.keras", (x, y))}, "the model has changed"),
        (gradscope.aggregate, {"reduction": "sum"}, 'reduction= has changed from "mean" to "sum"'),
        (gradscope.aggregate, {"slice": "0:300"}, "slice= has changed"),
        (gradscope.per_example, {}, "the command has changed"),
    ]:
        with pytest.raises(GradscopeError, match=message):
            resumed(function, **{"files": files, **changes})
    result, done = resumed(gradscope.aggregate, files, batch_size=64)
    assert done == 200
    assert_same(result, gradscope.aggregate(*files), exact=False)


@pytest.mark.parametrize(("name", "what"), [("data.npz", "data"), ("query.npz", "file query.npz")])
def test_a_file_written_again_is_refused(tmp_path, name, what):
    x, y = save_problem(tmp_path, 450)
    np.savez("query.npz", x=x[:2], y=y[:2])
    interrupted(gradscope.influence, query="query.npz")
    os.utime(name, (0, 0))
    with pytest.raises(GradscopeError, match=f"the {what} has changed"):
        resumed(gradscope.influence, query="query.npz")


def huber(delta):
    return keras.losses.Huber(delta).call


def shifted(offsets):
    """The table is too large to be a constant of the graph."""
    table = tf.constant(offsets * np.ones(500, "float32"))
    return lambda y, predicted: (predicted - y - tf.reduce_mean(table)) ** 2


@pytest.mark.parametrize(
    ("first", "change", "cause"),
    [
        ("mse", lambda model: model.compile(loss="mae"), "other operations"),
        (huber(50.0), lambda model: model.compile(loss=huber(60.0)), "other constants"),
        (shifted(1), lambda model: model.compile(loss=shifted(2)), "the first row"),
        ("mse", lambda model: setattr(model.layers[0], "activation", tf.sin), "other operations"),
        ("mse", lambda model: setattr(model.layers[0], "trainable", False), "other weights"),
    ],
)
def test_a_live_model_that_computes_something_else_is_refused(first, change, cause):
    def built():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(5), keras.layers.Dense(1)])
        for layer, name in zip(model.layers, "ab", strict=True):
            layer.name = name
        model.compile(loss=first)
        return model

    data, changed = (floats(6, rows=300), floats(1, rows=300)), built()
    interrupted(gradscope.aggregate, files=(built(), data))
    change(changed)
    with pytest.raises(GradscopeError, match=f"cannot resume: .*{cause}"):
        resumed(gradscope.aggregate, (changed, data))
    result, done = resumed(gradscope.aggregate, (built(), data))
    assert done >= 200
    oracle.assert_all_close(result, [*gradscope.aggregate(built(), data).values()])
