# Sourced by the other scripts. Makes .venv with the tested versions, if it is missing or out of date.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="$root/.venv"
wanted="$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum) $root"

if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
  python="${PYTHON:-python3}"
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: multi_token needs Python 3.11 or newer. Set PYTHON to one." >&2
    exit 1
  fi
  echo "Installing into $venv. This is done once." >&2
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  # torch goes first and alone, so that no other package's open range picks a different build.
  "$venv/bin/pip" install --quiet "$(grep '^torch==' "$root/constraints.txt")"
  "$venv/bin/pip" install --quiet --constraint "$root/constraints.txt" --editable "$root[quickstart,quantize,dev]"
  echo "$wanted" >"$venv/.installed"
fi
export PATH="$venv/bin:$PATH"
