#!/usr/bin/env bash
# Adds gradscope to an environment with other versions, and runs the tests that depend on them.
#   bash tests/versions.sh oldest
#   PYTHON=python3.13 bash tests/versions.sh colab
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1:-} in
  oldest) stack=('tensorflow==2.18.*' 'tf-keras==2.18.*' 'keras==3.10.*' 'numpy==1.26.*') ;;
  colab) stack=('tensorflow==2.20.*' 'tf-keras==2.20.*' 'keras==3.13.*' 'numpy<2.3') ;;
  *) echo "usage: bash tests/versions.sh oldest|colab" >&2 && exit 2 ;;
esac
bin=.venv-$1/bin
"${PYTHON:-python3}" -m venv --clear ".venv-$1"
versions() { "$bin/pip" freeze | grep -iE '^(tensorflow|keras|numpy)=='; }

"$bin/pip" install --quiet --no-compile "${stack[@]}" pytest pytest-xdist hypothesis
before=$(versions)
"$bin/pip" install --quiet --no-compile .
diff <(echo "$before") <(versions)

exec "$bin/pytest" -q --numprocesses auto --maxprocesses 4 -k 'not random and not parquet' \
  tests/test_questions.py tests/engine/test_{losses,sites}.py tests/data/formats \
  tests/models/loading/test_{formats,versions}.py tests/analysis/training/test_callback.py
