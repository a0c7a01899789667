import gc
import os
import subprocess
import sys
from functools import partial

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
gc.set_threshold(50_000)  # tracing makes many objects, and few are garbage until the test ends

# Nearly every case here traces a model of its own, which takes about a second.
TRACING = ("tests/analysis/", "tests/engine/", "tests/models/", "tests/run/")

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
        help="Leave out what starts a process or takes long: see docs/contributing.md.",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        kept = {}
        for item in items:
            long = item.get_closest_marker("slow") or item.get_closest_marker("long")
            if not (long or {"cluster", "browser"} & {*item.fixturenames}):
                test = item.nodeid.partition("[")[0]
                kept.setdefault(test if test.startswith(TRACING) else item.nodeid, item)
        items[:] = kept.values()


def pytest_collection_finish(session):
    if tf := sys.modules.get("tensorflow"):
        from tensorflow.python.framework import ops

        # TensorFlow would copy the Python stack, which is deep under pytest, into each operation.
        ops._create_c_op = partial(ops._create_c_op, extract_traceback=False)
        if session.config.getoption("quick"):
            tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    gc.freeze()  # modules live for good, so collections need not visit them


@pytest.fixture(autouse=True)
def no_process_if_quick(request, monkeypatch):
    if request.config.getoption("quick"):
        monkeypatch.setattr(subprocess.Popen, "__init__", lambda *_, **__: pytest.skip("a process"))
