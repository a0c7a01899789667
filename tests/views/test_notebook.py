"""A result as a table, a DataFrame, a figure and a file."""

import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gradscope
from gradscope.api.declaring import COMMANDS
from gradscope.cli import main
from gradscope.views.kinds import view_of
from gradscope.views.view import VIEWS
from tests.building import classes, classifier, floats
from tests.views import results

RELEASED = sorted(results.RELEASED.glob("*.h5"))
X, Y = floats(4), classes()


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_every_command(path, tmp_path):
    with gradscope.open(path) as result:
        table = result.to_pandas()
        texts = command("show", path, "--csv"), table.to_csv(index=False)
        pd.testing.assert_frame_equal(*(pd.read_csv(io.StringIO(text)) for text in texts))
        assert repr(result).split()[:8] == command("show", path).split()[:8]
        assert repr(result).split()[0] in result._repr_html_()
        assert result.plot()._repr_png_().startswith(b"\x89PNG")
        with gradscope.open(result.save(tmp_path / "copy.h5")) as copy:
            assert copy.tensors == result.tensors and copy.records == result.records
            pd.testing.assert_frame_equal(copy.to_pandas(), table)


def test_every_command_has_a_view_of_its_own():
    for path in RELEASED:
        with gradscope.open(path) as result:
            assert view_of(result).command == result.attrs["command"]
    assert {one.name for one in COMMANDS} <= set(VIEWS)


def test_the_tables_of_a_history_and_of_influence_hold_their_numbers(tmp_path, capsys):
    model = classifier(X, lambda L, x: x)
    history = gradscope.track(model, (X, Y), steps=2)
    np.testing.assert_array_equal(history.to_pandas()["norm/head.kernel"], history["head.kernel"])
    result = gradscope.influence(model, (X, Y), query=(X[:2], Y[:2]), progress=True)
    assert "Computing" in capsys.readouterr().err
    table = pd.read_csv(io.StringIO(command("show", result.save(tmp_path / "r.h5"), "--csv")))
    np.testing.assert_allclose(table[["query row 0", "query row 1"]].T, result["scores"], 1e-6)


def test_save_spares_other_files(tmp_path):
    (mine := tmp_path / "mine.h5").write_text("mine")
    with gradscope.open(RELEASED[0]) as result, pytest.raises(gradscope.GradscopeError):
        result.save(mine)
    assert mine.read_text() == "mine"
