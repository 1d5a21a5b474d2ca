#!/usr/bin/env bash
# Installs what is missing, then runs the linter, the type checker and the tests. Flags go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
./install.sh test
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/python -m pytest "$@"
