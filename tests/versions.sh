#!/usr/bin/env bash
# Adds gradscope to an environment with other versions, and runs the tests that depend on them.
#   bash tests/versions.sh oldest    # every dependency at its lower bound in pyproject.toml
#   PYTHON=python3.13 bash tests/versions.sh colab
# A second argument, install or test, does only that half.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # pip compiles nothing here, so Python must keep what it does
python=${PYTHON:-python3}
lower_bounds() {
  "$python" -c 'import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
needed = project["dependencies"] + project["optional-dependencies"]["all"]
print(*(one.replace(">=", "==") for one in needed if ">=" in one))'
}
case ${1:-} in
  oldest) read -ra stack <<<"$(lower_bounds)" ;;
  colab) stack=('tensorflow==2.20.*' 'tf-keras==2.20.*' 'keras==3.13.*' 'numpy<2.3' pyarrow tensorboard ray) ;;
  *) echo "usage: bash tests/versions.sh oldest|colab [install|test]" >&2 && exit 2 ;;
esac
bin=.venv-$1/bin
versions() { "$bin/pip" freeze | grep -iE '^(tensorflow|keras|numpy)=='; }

if [ "${2:-}" != test ]; then
  "$python" -m venv --clear ".venv-$1"
  "$bin/pip" install --quiet --no-compile "${stack[@]}" pytest pytest-xdist hypothesis
  before=$(versions)
  "$bin/pip" install --quiet --no-compile .
  diff <(echo "$before") <(versions)
fi
[ "${2:-}" != install ] || exit 0

exec "$bin/pytest" -q --numprocesses auto --maxprocesses 4 -k 'not random' \
  tests/project/test_questions.py tests/engine/{trace/test_{losses,sites}.py,curvature} \
  tests/data/{formats,test_orders.py} tests/models/loading/test_{formats,versions}.py \
  tests/analysis/training/test_callback.py tests/views/test_notebook.py \
  tests/cli/test_end_to_end.py::test_the_model_and_the_data_are_found \
  tests/run/test_cluster.py::test_a_bad_row_gives_the_usual_error_and_the_callers_ray_stays_open
