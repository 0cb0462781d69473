#!/usr/bin/env bash
# Lint, types, layers, and the tests. Arguments go to pytest, such as: -m "not slow"
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"

ruff check .
ruff format --check .
mypy
lint-imports --no-cache

pytest --quiet --numprocesses 2 --dist worksteal -rs "$@"
