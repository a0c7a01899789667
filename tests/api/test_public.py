"""What a Python caller meets: options in help() and in a type checker, and errors in keywords."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from mypy import api

import gradscope
from gradscope.api.declaring import COMMANDS as DECLARED
from gradscope.cli import COMMANDS
from tests.building import classes, classifier, floats

X, Y = floats(4), classes()
FUNCTIONS = {d.function.__name__: c for d in DECLARED for c in COMMANDS if c.name == d.name}


@pytest.fixture(scope="module")
def model():
    return classifier(X, lambda layers, x: x)


@pytest.mark.parametrize(
    "name", [*FUNCTIONS, "FlightRecorder", "GradientLogger", "Scope", "report"]
)
def test_help_has_each_option_with_its_type_and_meaning(name):
    entry = getattr(gradscope, name)
    parameters = inspect.signature(entry).parameters
    text = (entry.__init__ if inspect.isclass(entry) else entry).__doc__
    for parameter in parameters.values():
        assert parameter.annotation is not parameter.empty
        assert not re.search(r"\bAny\b", str(parameter.annotation))
        assert len(re.findall(rf"\n    {parameter.name}: \S", text)) == 1, parameter.name
    if name in FUNCTIONS:
        assert {option.name for option in FUNCTIONS[name].params} - {"json", "quiet"} <= {
            *parameters
        }


@pytest.mark.slow
def test_a_type_checker_catches_a_misspelt_name_or_choice(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[2])
    calls = ["store='norms', batch_size=4", "batchsize=4", "store='norm'", "sample='4'"]
    lines = [f"gradscope.per_example('m', 'd', {call})" for call in calls]
    (tmp_path / "use.py").write_text("\n".join(["import gradscope", *lines]))
    report, *_ = api.run([str(tmp_path / "use.py")])
    assert report.count("error:") == 3 and '"batch_size"?' in report, report


def test_an_error_keeps_a_file_name_that_looks_like_a_flag(model, tmp_path):
    np.savez(path := tmp_path / "run --x 1.npz", x=X)
    with pytest.raises(gradscope.GradscopeError, match=r"(?s)run --x 1\.npz.*of='class:predicted'"):
        gradscope.aggregate(model, path)


def test_the_reference_lists_each_command_with_its_options():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    own, shared = page.split("\n## ")[:2]
    rows = dict(re.findall(r"^\| `([\w-]+).*?` \|(.*)", own, re.M))
    assert list(rows) == [command.name for command in COMMANDS]
    everywhere = set()
    for command in COMMANDS:
        flags = {True: set(), False: set()}
        for option in command.params:
            spellings = {flag for flag in option.opts + option.secondary_opts if "--" in flag}
            is_own = getattr(option, "section", "Options") == "Options"
            flags[is_own or command.name == "report"] |= spellings
        assert set(re.findall(r"`(--[\w-]+)", rows[command.name])) == flags[True], command.name
        everywhere |= flags[False]
    assert set(re.findall(r"`(--[\w-]+)", shared)) == everywhere


@pytest.mark.parametrize(
    "options", [{"sample": 0}, {"seed": -1}, {"batch_size": 1.5}, {"clip": 0}, {"reduction": "all"}]
)
def test_a_declared_bound_or_choice_is_checked(model, options):
    with pytest.raises(gradscope.GradscopeError, match=f"^{next(iter(options))}= (must|cannot) be"):
        gradscope.aggregate(model, (X, Y), **options)


def test_errors_name_keywords_in_python_alone(model):
    for call in (
        lambda: gradscope.aggregate(model, X),
        lambda: gradscope.Scope(model).norms(X),
    ):
        with pytest.raises(gradscope.GradscopeError, match="of='class:predicted'") as error:
            call()
        assert "--" not in str(error.value) and "--of class:predicted" in error.value.message


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("shapes", {"workers": 2}),
        ("input_gradients", {"include_frozen": True}),
        ("aggregate", {"code": "layers.py"}),
        ("aggregate", {"encoding": "cp1251"}),
        ("aggregate", {"loss": "mse", "of": "layer:flatten*"}),
    ],
)
def test_an_option_that_cannot_be_used_warns(model, function, options):
    flag = next(iter(options)).replace("_", "-")
    warnings = getattr(gradscope, function)(model, (X, Y), **options).warnings
    assert [text.partition(" ")[0] for text in warnings if "no effect" in text] == [f"--{flag}"]
