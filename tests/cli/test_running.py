"""The command line around the library: finding files, passing options, ending well."""

import json
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

import gradscope
from gradscope.cli import main
from gradscope.models import runtime
from gradscope.store import Writer
from tests.views import results

SAMPLES = Path(__file__).parents[2] / "sample_models"


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """A folder with a model and its data. Records what reaches the library."""
    for name in ("model.keras", "data.npz"):
        shutil.copy(SAMPLES / "lenet5" / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name in ("MODEL", "DATA", "DEBUG"):
        monkeypatch.delenv(f"GRADSCOPE_{name}", raising=False)
    made = []

    def library(model, data, **options):
        made.append({"model": str(model), "data": data and str(data), **options})
        print("from the user's code")
        output, command = options.get("output"), click.get_current_context().command.name
        return results.per_example(output, command=command if output else "per-example")

    monkeypatch.setattr(runtime, "import_tensorflow", lambda quiet: None)
    for function in ("aggregate", "per_example", "input_gradients", "shapes"):
        monkeypatch.setitem(vars(gradscope), function, library)
    return made


def run(line, status=0, **environment):
    done = CliRunner().invoke(main, line, env=environment)
    assert done.exit_code == status, done.output
    return done


@pytest.mark.parametrize(
    "files", ["", "model.keras", "data.npz", "model.keras data.npz", "data.npz model.keras"]
)
def test_files_are_known_by_content(calls, files):
    results.per_example("earlier.h5").close()
    Path("README.md").write_text("# Notes\n\nSome words, and some more.\n")
    done = run(f"per-example {files}")
    assert (calls[0]["model"], calls[0]["data"]) == ("model.keras", "data.npz")
    assert calls[0]["output"] == Path("model.per-example.h5")
    assert done.stderr.count("found in the current folder") == 2 - len(files.split())


def test_several_candidates_and_the_environment(calls):
    shutil.copy("data.npz", "more.bin")
    assert "several: data.npz, more.bin" in run("aggregate", 2).stderr
    assert "from GRADSCOPE_DATA" in run("aggregate", GRADSCOPE_DATA="more.bin").stderr
    run("aggregate data.npz", GRADSCOPE_DATA="more.bin")
    run("shapes")
    assert [call["data"] for call in calls] == ["more.bin", "data.npz", None]
    assert "output" not in calls[-1]


def test_a_file_of_labels_is_not_the_data(calls):
    np.save("y.npy", np.arange(3))
    run("aggregate --y y.npy")
    assert (calls[0]["data"], calls[0]["y"]) == ("data.npz", ["y.npy"])


def test_with_a_class_the_model_is_its_weights(calls):
    shutil.copy(SAMPLES / "lenet5_subclassed" / "lenet.weights.h5", ".")
    run("aggregate --code lenet.py:LeNet")
    assert calls[0]["model"] == "lenet.weights.h5"
    Path("model.keras").unlink()
    assert "--code FILE.py:Name" in run("aggregate", 2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("aggregate modle.keras data.npz", "Nearest names in that folder: model.keras"),
        ("aggregate model.keras no/data.npz", "the data 'no/data.npz' does not exist"),
        ("aggregate '\x1b[2J'", r"'\x1b[2J' does not exist"),
        ("aggregate earlier.h5 data.npz", "is a gradscope result, not the model"),
        ("aggregate -o data.npz --force", "never overwritten"),
        ("aggregate -o no/out.h5", "does not exist"),
        ("aggregate --batch-size 0", "--batch-size"),
        ("input --baseline grey", "neither a number nor a file"),
    ],
)
def test_refusals_come_before_any_work(calls, line, message):
    results.per_example("earlier.h5").close()
    done = run(line, 2)
    assert message in done.stderr and not done.stdout and not calls


def test_options_reach_the_library(calls):
    run("input --x a=b --x c=d --no-from-logits --seed 0 --baseline 0 --slice -5: --scale 1/255")
    run("input --baseline data.npz model.keras data.npz")
    expected = {"x": ["a=b", "c=d"], "from_logits": False, "seed": 0, "baseline": 0.0}
    assert calls[0].items() >= (expected | {"slice": "-5:", "scale": "1/255"}).items()
    assert calls[1]["baseline"] == Path("data.npz")
    assert not calls[1].keys() & {"x", "from_logits", "seed", "json", "quiet"}


def test_stdout_holds_only_the_result(calls):
    assert json.loads(run("per-example --json").stdout)["output"] == "model.per-example.h5"
    assert run("per-example").stdout.startswith("Per-example gradients")
    quiet = run("per-example --quiet")
    assert quiet.stdout == "" and calls[-1]["progress"] is None
    assert "Warning: The pixels" in quiet.stderr and "Using" not in quiet.stderr


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (gradscope.GradscopeError("no loss."), 2, "Error: no loss.\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\nThe rows so far are kept: add --resume"),
        (MemoryError(), 2, "smaller --batch-size"),
        (ValueError("line\n" * 99), 2, "unexpected ValueError"),
    ],
)
def test_failures_are_a_few_lines(monkeypatch, error, status, message):
    def fail(model, data, output, **options):
        with Writer(output, rows=2, attrs={}, resume={}) as writer:
            writer.checkpoint(1, {})
            raise error

    monkeypatch.setitem(vars(gradscope), "aggregate", fail)
    text = run("aggregate -q", status).stderr
    assert message in text and "Traceback" not in text and len(text.splitlines()) <= 7
    assert "Traceback" in run("aggregate", status, GRADSCOPE_DEBUG="1").stderr


@pytest.mark.parametrize("name", main.commands)
def test_every_option_has_help(name):
    text = run([name, "--help"]).stdout
    options = [p for p in main.commands[name].params if p.param_type_name == "option"]
    assert all(option.help and option.opts[-1] in text for option in options)
    assert "..." not in run("--help").stdout.partition("Commands:")[2]
