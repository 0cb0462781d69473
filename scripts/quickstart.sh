#!/usr/bin/env bash
# Installs if need be, then runs `multi-token quickstart` with the given flags.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
exec multi-token quickstart "$@"
