"""The command, the file that it writes, and numbers at the edge of their range."""

import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gradscope
from gradscope.cli import main
from gradscope.store import Writer
from tests.views import results


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.h5", "b.h5"):
        shutil.copy(results.RELEASED / "per-example.h5", name)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_the_command_needs_no_tensorflow_and_replaces_its_own_page():
    gradscope.report("a.h5")
    command = [sys.executable, "-X", "importtime", "-m", "gradscope", "report", "a.h5", "b.h5"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Report: report.html (")
    assert "h5py" in done.stderr and not re.search(r"\| +(tensorflow|keras)", done.stderr)
    assert Path("report.html").read_text("utf-8").count("<article") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.h5 -o mine.html", "mine.html exists and is not a gradscope report"),
        ("a.h5 -o b.h5", "b.h5 is a gradscope result"),
        ("a.h5 -o a.h5 --force", "a result that this report reads"),
        ("a.h5 -o link.html --force", "a result that this report reads"),
        ("a.h5 -o absent/report.html", "does not exist"),
        ("a.h5 -o .", "is a folder"),
        ("a.h5 mine.html", "not a gradscope result"),
        ("absent.h5", "does not exist"),
    ],
)
def test_refusals_harm_nothing(arguments, message):
    Path("mine.html").write_text("<!doctype html>mine")
    Path("link.html").symlink_to("a.h5")
    before = contents()
    done = CliRunner().invoke(main, ["report", *arguments.split()])
    assert done.exit_code == 2 and message in done.stderr
    assert contents() == before


def test_force_replaces_another_file():
    Path("mine.html").write_text("mine")
    assert "<svg" in gradscope.report("a.h5", "mine.html", force=True).read_text("utf-8")


def test_a_full_disk_leaves_the_earlier_page():
    gradscope.report("a.h5")
    before = contents()
    done = subprocess.run(
        [sys.executable, "-B", "-m", "gradscope", "report", "b.h5"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert done.returncode == 2 and "the disk is full" in done.stderr
    assert contents() == before


def test_results_are_left_open_and_other_things_refused():
    with gradscope.open("a.h5") as result:
        gradscope.report(result)
        assert result["examples/index"][1] == 1
    for wrong in ([], None, [np.ones(3)], result):
        with pytest.raises(gradscope.GradscopeError):
            gradscope.report(wrong)


def test_no_note_warning_or_reason_is_left_out_or_cut():
    said = [f"Remark {n}; use --split." for n in range(600)]
    finding = {"severity": "note", "code": "c", "where": "w", "advice": "", "examples": []}
    with Writer(None, rows=0, attrs={"command": "doctor"}) as writer:
        for note, warning in zip(said[:100], said[100:200], strict=True):
            writer.note(note)
            writer.warn(warning)
        writer.record("findings", [finding | {"message": text} for text in said[200:]])
        page = gradscope.report([writer.commit(), "a.h5"]).read_text("utf-8")
    with gradscope.open("a.h5") as result:
        said += [*result.notes, *result.missing.values()]
    assert [text for text in said if text not in page] == []


@given(st.lists(st.floats(), min_size=1, max_size=5))
@example([0.0])
@example([np.nan])
@example([5e-324, 1.7e308])
@example([-1.7e308, 1.7e308])
@example([1.0, 1.0000001])
@settings(max_examples=10)
def test_any_numbers_give_finite_coordinates(numbers):
    values = np.array(numbers)
    keys = "examples/loss", "examples/grad_norm", "norms/w", "per_example/w", "history/loss"
    with Writer(None, rows=0, attrs={"command": "history"}) as writer:
        for key in (*keys, "history/norm/w"):
            writer.put(tuple(key.split("/")), values)
        for key in (("examples", "index"), ("history", "step")):
            writer.put(key, np.arange(len(values)))
        page = gradscope.report(writer.commit()).read_text("utf-8")
    places = re.findall(r' (?:d|x|y|x1|x2|cx)="([^"]*)"', page)
    assert places and not re.search("nan|inf", " ".join(places))
