"""Files of every released format version open whole."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

import gradscope
from gradscope.cli import COMMANDS, main

FOLDER = Path(__file__).parents[1] / "fixtures" / "format1"
FILES = sorted(FOLDER.glob("*.h5"))


def test_each_command_has_a_file():
    writers = {command.name for command in COMMANDS} - {"show", "report"}
    assert writers <= {path.stem for path in FILES}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_everything_in_the_file_is_read(path, tmp_path):
    with h5py.File(path) as file, gradscope.open(path) as result:
        names = []
        file.visit(names.append)
        datasets = [name for name in names if isinstance(file[name], h5py.Dataset)]
        assert datasets
        for name in datasets:
            if name.startswith("records/"):
                assert name.removeprefix("records/") in result.records
            else:
                stored = file[name].asstr() if file[name].dtype == object else file[name]
                np.testing.assert_array_equal(np.asarray(result[name]), stored[()])
        assert result.attrs["format_version"] == 1
    assert CliRunner().invoke(main, ["show", str(path)]).exit_code == 0
    assert gradscope.report(path, tmp_path / "report.html").stat().st_size


def test_the_files_still_mean_the_same():
    with (
        gradscope.open(FOLDER / "per-example.h5") as full,
        gradscope.open(FOLDER / "per-example-compact.h5") as compact,
        gradscope.open(FOLDER / "aggregate.h5") as mean,
    ):
        names = ["conv.kernel", "conv.bias", "table.embeddings", "head.kernel", "head.bias"]
        assert list(full) == list(compact) == list(mean) == names
        assert set(full.missing) == {"frozen.kernel", "frozen.bias"}
        for name in names:
            rows = full[name][:]
            penalty = mean["penalty/head.kernel"][:] if name == "head.kernel" else 0
            np.testing.assert_allclose(compact[name][:], rows, atol=1e-6)
            np.testing.assert_allclose(mean[name][:], rows.mean(0) + penalty, atol=1e-6)
