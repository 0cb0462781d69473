#!/usr/bin/env bash
# Lint, types, layers, the tests, the model tests on an older transformers, and the wheel.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
cd "$root"

ruff check .
ruff format --check .
mypy
lint-imports --no-cache

# The last release that calls its cache `past_key_values`. It brings its own hub client.
older="$venv/transformers-5.17.0"
[ -d "$older" ] || pip install --quiet --no-deps --target "$older" transformers==5.17.0 huggingface_hub==1.33.0 httpx httpcore certifi
PYTHONPATH="$older" python -c 'import transformers; assert transformers.__version__ == "5.17.0"'
PYTHONPATH="$older" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest --quiet tests/test_model.py tests/test_prompt.py

pytest --quiet --numprocesses 2 --dist worksteal -rs "$@"
