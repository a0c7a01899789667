import os
import subprocess
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="Skip the tests that start a process, and all but two cases of each table of models.",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        seen, kept = Counter(), []
        for item in items:
            seen[test := item.nodeid.partition("[")[0]] += 1
            traces = test.startswith(
                ("tests/engine", "tests/analysis", "tests/models", "tests/run")
            )
            if not (traces and seen[test] > 2) and not {"cluster", "browser"} & {
                *item.fixturenames
            }:
                kept.append(item)
        items[:] = kept


@pytest.fixture(autouse=True)
def no_process_if_quick(request, monkeypatch):
    if request.config.getoption("quick"):
        monkeypatch.setattr(subprocess.Popen, "__init__", lambda *_, **__: pytest.skip("a process"))
