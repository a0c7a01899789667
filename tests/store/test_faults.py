"""Whatever goes wrong, no file is harmed, and an interrupted run can carry on."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gradscope
from gradscope import GradscopeError
from gradscope.store import Writer, checkpoint, sinks

ROWS = np.arange(40 * 500, dtype="float32").reshape(40, 500)
IDENTITY = {"model": "m1", "data": "d1", "options": {"store": "full", "from_logits": None}}


def run(path, fault=lambda start: None, identity=IDENTITY, **options):
    """A small run with a reducer. Gives the row where it began."""
    with Writer(path, rows=40, attrs={"command": "input"}, resume=identity, **options) as writer:
        total = writer.state.get(("sum",), np.zeros(500))
        for start in range(writer.done, 40, 10):
            rows = ROWS[start : start + 10]
            labels = rows[:, 0].astype(int).astype(str)
            writer.write_rows(start, {("examples", "label"): labels, ("input", "x"): rows})
            writer.warn(f"row {start}")
            total = total + rows.sum(0)
            fault(start)
            writer.checkpoint(start + 10, {("sum",): total})
        writer.put(("sum",), total)
        fault(40)
        writer.commit().close()
        return writer.done


def assert_complete(path):
    with gradscope.open(path) as result:
        np.testing.assert_array_equal(result["x"], ROWS)
        np.testing.assert_array_equal(result["sum"], ROWS.sum(0))
        assert list(result["examples/label"]) == [str(500 * i) for i in range(40)]
        assert result.warnings == ["row 0", "row 10", "row 20", "row 30"]
    assert os.listdir(path.parent) == [path.name]


def interrupt(path, at=20, error=KeyboardInterrupt, **options):
    def fault(start):
        if start == at:
            raise error

    with pytest.raises(error):
        run(path, fault, **options)


def in_process(code):
    prelude = "import os, resource, signal\nfrom tests.store.test_faults import *\n"
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


@pytest.mark.parametrize("at", [0, 20, 40])
def test_kill_then_resume(path, at):
    run(path)
    earlier = path.read_bytes()
    killed = in_process(f"run({str(path)!r}, lambda i: i == {at} and os.kill(os.getpid(), 9))")
    assert killed.returncode == -signal.SIGKILL
    assert path.read_bytes() == earlier
    assert run(path, resuming=True) == at
    assert_complete(path)


def test_kill_while_committing(path):
    code = "sinks.check_target = lambda *a: os.kill(os.getpid(), 9)"
    killed = in_process(f"run({str(path)!r}, lambda i: exec({code!r}, globals()))")
    assert killed.returncode == -signal.SIGKILL and not path.exists()
    assert run(path, resuming=True) == 40
    assert_complete(path)


@pytest.mark.parametrize(("limit", "done"), [(100, 0), (50_000, 20), (87_000, 40)])
def test_full_disk_then_resume(path, limit, done):
    """The limits fall in the first rows, in the middle, and in HDF5's closing metadata."""
    failed = in_process(
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
        f"try: run({str(path)!r})\n"
        "except GradscopeError as error: print(error)"
    )
    assert (failed.returncode, failed.stderr) == (0, "")
    assert "the disk is full" in failed.stdout and not path.exists()
    assert run(path, resuming=True) == done
    assert_complete(path)


@pytest.mark.parametrize(
    ("at", "error", "done"),
    [
        (20, KeyboardInterrupt, 20),
        (20, MemoryError, 20),
        (0, KeyboardInterrupt, 0),
        (20, GradscopeError, 0),
    ],
)
def test_what_survives_an_error(path, at, error, done):
    interrupt(path, at, error)
    assert os.listdir(path.parent) == ([".out.h5.partial"] if done else [])
    assert run(path, resuming=True) == done
    assert_complete(path)


def test_a_refused_resume_keeps_the_earlier_work(path):
    interrupt(path)
    interrupt(path, 20, GradscopeError, resuming=True)
    for change, message in [
        ({"model": "m2"}, "the model has changed"),
        ({"data": "d2"}, "the data has changed"),
        (
            {"options": {"store": "full", "from_logits": True}},
            "resume: --from-logits has changed from its default to true.",
        ),
    ]:
        with pytest.raises(GradscopeError, match=message):
            run(path, identity=IDENTITY | change, resuming=True)
    assert run(path, resuming=True) == 20
    assert_complete(path)


def test_without_resuming_an_old_partial_is_discarded(path):
    interrupt(path)
    assert run(path) == 0
    assert_complete(path)


def test_a_damaged_partial_is_refused(path):
    interrupt(path)
    os.truncate(path.with_name(".out.h5.partial") / "data", 5000)
    with pytest.raises(GradscopeError, match="damaged"):
        run(path, resuming=True)


@pytest.mark.parametrize(("sync_after", "done"), [(0, 20), (1000, 0)])
def test_after_a_restart_only_synced_rows_count(path, monkeypatch, sync_after, done):
    monkeypatch.setattr(sinks, "SYNC_AFTER_SECONDS", sync_after)
    interrupt(path)
    host, started = checkpoint._boot()
    monkeypatch.setattr(checkpoint, "_boot", lambda: (host, started + 600))
    assert run(path, resuming=True) == done
    assert_complete(path)


def test_a_second_run_to_one_output_is_refused(path):
    def second(start):
        with pytest.raises(GradscopeError, match="another gradscope run is writing"):
            run(path, resuming=True)

    run(path, second)
    assert_complete(path)


def test_a_system_without_locks_still_writes(path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(GradscopeError, match="has no locks"):
        run(path, resuming=True)
    run(path)
    assert_complete(path)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_inputs_are_never_overwritten(tmp_path, link):
    output = model = tmp_path / "model.h5"
    model.write_text("model")
    if link:
        link(model, output := tmp_path / "link.h5")
    for protect in (model, tmp_path):
        with pytest.raises(GradscopeError, match="never overwritten"):
            run(output, protect=[protect], force=True)
    assert model.read_text() == "model"


def test_another_file_needs_force_even_if_it_appears_late(path):
    with pytest.raises(GradscopeError, match="--force"):
        run(path, lambda start: path.write_text("thesis"))
    with pytest.raises(GradscopeError, match="--force"):
        Writer(path, rows=1, attrs={})
    assert path.read_text() == "thesis"
    assert run(path, force=True, resuming=True) == 40
    assert_complete(path)


def test_places_that_cannot_hold_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in [("", "a folder"), ("no/out.h5", "not exist"), ("pipe", "not a regular")]:
        with pytest.raises(GradscopeError, match=message):
            run(tmp_path / name, force=True)


@pytest.mark.skipif(os.geteuid() == 0, reason="root writes anywhere")
def test_read_only_folder(path):
    path.parent.chmod(0o500)
    with pytest.raises(GradscopeError, match="read-only"):
        Writer(path, rows=1, attrs={})


def test_an_open_result_can_be_replaced(path):
    run(path)
    with gradscope.open(path) as earlier:
        run(path)
        np.testing.assert_array_equal(earlier["x"], ROWS)
    assert_complete(path)
