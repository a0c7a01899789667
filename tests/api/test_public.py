"""What a Python caller meets: options in help() and in a type checker, and errors in keywords."""

import inspect
import re
from pathlib import Path

import pytest
from mypy import api

import gradscope
from gradscope.base.public import as_keywords
from gradscope.cli import COMMANDS
from tests.building import classes, classifier, floats

X, Y = floats(4), classes()
FUNCTIONS = {c.callback.__name__: c for c in COMMANDS if c.name not in ("show", "report")}


@pytest.fixture(scope="module")
def model():
    return classifier(X, lambda layers, x: x)


@pytest.mark.parametrize("name", [*FUNCTIONS, "GradientLogger", "Scope", "report"])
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


def test_a_type_checker_catches_a_misspelt_name_or_choice(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[2])
    calls = ["store='norms', batch_size=4", "batchsize=4", "store='norm'", "sample='4'"]
    lines = [f"gradscope.per_example('m', 'd', {call})" for call in calls]
    (tmp_path / "use.py").write_text("\n".join(["import gradscope", *lines]))
    report, *_ = api.run([str(tmp_path / "use.py")])
    assert report.count("error:") == 3 and '"batch_size"?' in report, report


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Use --of class:true or --of output.", "Use of='class:true' or of='output'."),
        ("a smaller --batch-size or --slice 0:4.", "a smaller batch_size= or slice='0:4'."),
        ("--loss binary_crossentropy --from-logits", "loss='binary_crossentropy' from_logits=True"),
        ("Give --code FILE.py:Name, or --trust.", "Give code='FILE.py:Name', or trust=True."),
        ("add --scale 1/255 (--scale), not -o.", "add scale=1/255 (scale=), not output=."),
        ("with --code to reach ' --x' in a--y.csv", "with code= to reach ' --x' in a--y.csv"),
        ("Start one with `ray start --head`.", "Start one with `ray start --head`."),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert as_keywords(flags) == keywords


def test_errors_name_keywords_in_python_alone(model):
    for call in (
        lambda: gradscope.aggregate(model, X),
        lambda: gradscope.Scope(model).norms(X),
    ):
        with pytest.raises(gradscope.GradscopeError, match="of='class:predicted'") as error:
            call()
        assert "--" not in str(error.value) and "--of class:predicted" in error.value.with_flags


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
