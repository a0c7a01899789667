import json

import numpy as np
import pytest
from click.testing import CliRunner

import gradscope
from gradscope.analysis.doctor.job import Doctor
from gradscope.cli import main
from tests.analysis.doctor.support import constant, data, dense, findings, head, stack


@pytest.fixture
def patient():
    x, y = data()
    x[[3, 41], 0] = np.nan
    x[20] *= 1000
    model = stack(lambda: [dense("[b]a", bias_initializer=constant([-9000, 0] * 8)), head()])
    return model, (x, y)


def test_exit_status_json_and_table(patient, tmp_path, monkeypatch):
    model, (x, y) = patient
    monkeypatch.chdir(tmp_path)
    model.save("model.keras")
    np.savez("data.npz", x=x, y=y)
    runner = CliRunner()

    failed = runner.invoke(main, ["doctor", "--json"])
    first = json.loads(failed.stdout)["findings"][0]
    assert failed.exit_code == 1
    assert (first["code"], first["severity"], first["examples"]) == ("non-finite", "error", [3, 41])
    with gradscope.open("model.doctor.h5") as result:
        assert result["samples/index"][:].tolist() == [3, 20, 41]
        norms = gradscope.per_example(model, (x, y), store="norms")["examples/grad_norm"]
        np.testing.assert_allclose(result["examples/grad_norm"][:], norms, rtol=1e-4)

    shown = runner.invoke(main, ["show", "model.doctor.h5"]).stdout
    assert "Rows: 3, 41" in shown and "warning: dead-units in [b]a" in shown
    assert "Found 1 error, 2 warnings." in shown

    warned = runner.invoke(main, ["doctor", "--slice", "4:40", "--quiet", "--budget", "0"])
    assert (warned.exit_code, warned.stdout) == (0, "") and "dead-units" in warned.stderr


def test_findings_survive_an_interruption_and_another_batch_size(patient, tmp_path, monkeypatch):
    whole, step, path = findings(*patient), Doctor.step, tmp_path / "result.h5"

    def interrupted(job, batch):
        if batch.index[0] == 30:
            raise KeyboardInterrupt
        return step(job, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Doctor, "step", interrupted)
        gradscope.doctor(*patient, batch_size=10, output=path, budget=0)
    assert findings(*patient, batch_size=7, output=path, resume=True) == whole
