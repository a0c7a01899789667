#!/usr/bin/env bash
# Installs gradscope with every extra into .venv, and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # pip compiles nothing here, so Python must keep what it does
[ -d .venv ] || python3 -m venv .venv
.venv/bin/pip install --quiet --no-compile --editable '.[all,dev]'
exec .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
