#!/usr/bin/env bash
# The tests and benchmarks that need CUDA or MPS, in the environment that is active, with the most useful first.
# It needs no network and sets nothing that changes how the library runs. A part that fails does not stop the others.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

python -c 'import sys, torch; sys.exit(None if torch.accelerator.is_available() else "error: torch finds no GPU.")' || exit
status=0
timeout 200 python -m pytest --quiet -rs tests/loading/test_devices.py -k "not simulated" || status=1
timeout 300 python benchmarks/gpu.py || status=1
timeout 90 python benchmarks/engine.py graphs sampling cache || status=1
exit $status
