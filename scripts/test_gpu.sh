#!/usr/bin/env bash
# The tests and benchmarks that need CUDA or MPS, in the environment that is active. It needs no network.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 USE_HUB_KERNELS=NO PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

python -c 'import sys, torch; sys.exit(None if torch.accelerator.is_available() else "error: torch finds no GPU.")'
python -m pytest --quiet -rs tests/loading/test_devices.py -k "not simulated"
python benchmarks/engine.py cache sampling graphs
python benchmarks/real_size.py --bits 16
