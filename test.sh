#!/usr/bin/env bash
# Installs what is missing, then runs the linter, the type checker and the quick tests.
# With --all as the first flag, it runs the slow tests too. Other flags go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
unset PYTHONDONTWRITEBYTECODE # else each of the tests' many processes compiles torch's source
which_tests="not slow"
if [[ ${1:-} == --all ]]; then
  which_tests=""
  shift
fi
./install.sh test
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy &
# The models are tiny, so processes are faster than threads. One more than the cores fills the waits.
workers=$(($(nproc) + 1))
OMP_NUM_THREADS=1 .venv/bin/python -m pytest -m "$which_tests" \
  --numprocesses $workers --maxprocesses 4 --dist worksteal "$@"
wait $! # for the type checker's verdict
