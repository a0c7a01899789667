"""Ray, on a real cluster of two nodes with a core each, and as --workers starts it."""

import os
import re
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import ray
import tensorflow as tf
from ray.cluster_utils import Cluster

import gradscope
from gradscope import GradscopeError
from gradscope.run import cluster as pool
from gradscope.run.connection import confined, connected
from gradscope.run.options import Options
from tests.run.support import (
    SAMPLES,
    Watcher,
    assert_same,
    interrupt,
    save_problem,
    start,
    wait_until,
)

FILES = "model.keras", "data.npz"


@pytest.fixture(scope="module", autouse=True)
def own_files():
    """Ray's token and logs. The folder's path is short because it holds sockets."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
    ):
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture(scope="module")
def cluster(own_files):
    nodes = Cluster()
    with confined():
        for _ in range(2):
            nodes.add_node(num_cpus=1, include_dashboard=False)
    yield nodes
    nodes.shutdown()


def workers_of(node):
    [raylet] = node.all_processes["raylet"]
    children = psutil.Process(raylet.process.pid).children(recursive=True)
    return [child for child in children if child.name().startswith("ray::Worker")]


@pytest.mark.slow
def test_a_killed_worker_loses_and_doubles_no_row(cluster, tmp_path):
    x, y = save_problem(tmp_path, 2005)
    x[[450, 460, 1900], 0] = np.nan

    def kill():
        [[first], [_]] = map(workers_of, cluster.list_all_nodes())
        first.kill()

    watcher, given = Watcher({500: kill}), {"model": "model.keras", "data": (x, y)}
    result = gradscope.per_example(**given, batch_size=10, ray=cluster.address, progress=watcher)
    assert not watcher.actions and watcher.done == 2005 and not ray.is_initialized()
    assert "first seen in row 450" in result.warnings[0]
    assert_same(result, gradscope.per_example(**given, batch_size=10), exact=False)


@pytest.mark.slow
def test_code_relative_paths_and_resume(cluster):
    for name in ("model.keras", "data.npz", "layers.py"):
        shutil.copy(SAMPLES / "autoencoder" / name, name)
    options = {"code": "layers.py", "activations": True, "batch_size": 8, "output": "out.h5"}
    with pytest.raises(KeyboardInterrupt):
        gradscope.intermediate(*FILES, **options, progress=Watcher({16: interrupt}))
    spread = {"ray": cluster.address, "workers": 1, "progress": Watcher(), "resume": True}
    result = gradscope.intermediate(*FILES, **options, **spread)
    assert spread["progress"].resumed == 16
    assert_same(result, gradscope.intermediate(*FILES, **options | {"output": None}), exact=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("input_gradients", {"method": "smoothgrad", "steps": 2}),
        ("rank", {}),
        ("influence", {"query": "query.npz", "method": "ekfac"}),
    ],
)
@pytest.mark.slow
def test_other_commands_equal_one_process(cluster, tmp_path, name, options):
    x, y = save_problem(tmp_path, 100)
    np.savez("query.npz", x=x[:2], y=y[:2])
    function = getattr(gradscope, name)
    result = function(*FILES, **options, batch_size=16, ray=cluster.address, workers=1)
    assert_same(result, function(*FILES, **options, batch_size=16), exact=False)


@pytest.mark.slow
def test_factors_pass_between_workers_and_one_process(cluster, tmp_path):
    save_problem(tmp_path, 100)
    options = {"query": "data.npz", "query_slice": "0:2", "method": "ekfac", "factors": "f"}
    spread = {"ray": cluster.address, "workers": 1, "batch_size": 16}
    written = gradscope.influence(*FILES, **options, **spread)
    for where in ({}, spread):
        read = gradscope.influence(*FILES, **options, **where)
        assert "EK-FAC's factors were read from f." in read.notes
        assert_same(read, written, exact=False)


def test_a_worker_refuses_other_files(cluster, tmp_path):
    save_problem(tmp_path, 100)
    watcher = Watcher()
    watcher.note = lambda text: save_problem(tmp_path, 101, seed=1)  # as the workers start
    with pytest.raises(GradscopeError, match=r"on the Ray node .*: the model, data is not the one"):
        gradscope.aggregate(*FILES, ray=cluster.address, workers=1, progress=watcher)


def test_a_bad_row_gives_the_usual_error_and_the_callers_ray_stays_open(cluster):
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Dense(1)])
    model.save("model.keras")
    x = np.ones((70_000, 2))
    x[[40_000, 41_000]] = 0.5
    messages = []
    with connected(cluster.address, None):
        for workers in (None, 1):
            with pytest.raises(GradscopeError, match="row 40000") as error:
                gradscope.aggregate("model.keras", x, of="output", batch_size=1000, workers=workers)
            messages.append(str(error.value))
        assert ray.is_initialized()
    assert messages[0] == messages[1]


@pytest.mark.slow
def test_the_other_node_takes_over_from_a_lost_one(cluster, tmp_path, monkeypatch):
    save_problem(tmp_path, 1000)
    monkeypatch.setattr(pool, "_OVERDUE_SECONDS", 0.5)
    [node] = cluster.worker_nodes
    watcher, options = Watcher({200: lambda: cluster.remove_node(node)}), {"stats": True}
    result = gradscope.aggregate(
        *FILES, **options, batch_size=10, ray=cluster.address, progress=watcher
    )
    assert not watcher.actions and "workers: 2" in watcher.notes[0]
    assert_same(result, gradscope.aggregate(*FILES, **options, batch_size=10), exact=False)
    with confined():
        cluster.add_node(num_cpus=1)


def test_local_workers_are_quiet_keep_to_loopback_and_leave_nothing(tmp_path):
    save_problem(tmp_path, 3000)
    command = "aggregate", *FILES, "--batch-size=2", "-o", "out.h5", "--workers=2"
    process = start(*command, process_group=0)
    wait_until(Path(".out.h5.partial/checkpoint").exists, process)
    family = [driver := psutil.Process(process.pid), *driver.children(recursive=True)]
    sockets = [socket for member in family for socket in member.net_connections()]
    addresses = {end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end}
    commands = " ".join(word for member in family for word in member.cmdline())
    os.killpg(process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
    output, errors = process.communicate()

    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "gcs_server" in commands and "dashboard.py" not in commands
    assert process.returncode == 130 and not output
    said = "Computing.*\nStarting.*\n(.* done.\n)*Interrupted.\n.*add --resume.*\n"
    assert re.fullmatch(said, errors), errors
    for _ in range(100):
        if not (left := [p for p in family if p.is_running() and p.status() != "zombie"]):
            break
        time.sleep(0.1)
    assert not left
    result = gradscope.aggregate(*FILES, output="out.h5", resume=True)
    assert_same(result, gradscope.aggregate(*FILES), exact=False)


def test_what_cannot_work_is_refused(cluster, tmp_path):
    x, y = save_problem(tmp_path, 4)
    with pytest.raises(GradscopeError, match="a live model cannot be used"):
        gradscope.aggregate(keras.saving.load_model("model.keras"), (x, y), workers=2)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    with pytest.raises(GradscopeError, match="cannot be sent to Ray workers"):
        gradscope.aggregate("model.keras", dataset, ray=cluster.address)
    for address in ("localhost", "ray://localhost:10001", "localhost:port"):
        with pytest.raises(GradscopeError, match="HOST:PORT"):
            gradscope.aggregate(*FILES, ray=address)
    with socket.socket() as deaf, pytest.raises(GradscopeError, match="no Ray cluster answers"):
        deaf.bind(("127.0.0.1", 0))
        gradscope.aggregate(*FILES, ray=f"127.0.0.1:{deaf.getsockname()[1]}")


def test_without_ray_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(GradscopeError, match="pip install ray"):
        gradscope.aggregate(*FILES, workers=2)


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        ([{"CPU": 16}], 3, (3, 5, 0)),
        ([{"CPU": 6}, {"CPU": 6}], 3, (3, 3, 0)),
        ([{}, {"CPU": 16}, {"CPU": 8}], None, (6, 4, 0)),
        ([{"CPU": 1}, {"CPU": 1}], 5, (2, 1, 0)),
        ([{"CPU": 64}, {"CPU": 8, "GPU": 2}], None, (2, 4, 1)),
        ([{"CPU": 8, "GPU": 1}], 2, (2, 4, 0.5)),
    ],
)
def test_workers_share_the_cores(nodes, workers, expected):
    assert pool.shares(nodes, Options(workers=workers)) == expected
