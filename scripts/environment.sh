# Sourced by the other scripts. Makes .venv with the tested versions, if it is missing or out of date.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
venv="$root/.venv"
bin="$venv/bin"
case "$(uname -s)" in MINGW* | MSYS* | CYGWIN*) bin="$venv/Scripts" ;; esac
wanted="$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum) $root"

if [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
  python="${PYTHON:-python3}"
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: multi_token needs Python 3.11 or newer. Set PYTHON to one." >&2
    exit 1
  fi
  echo "Installing into $venv. This is done once." >&2
  [ -e "$bin/activate" ] || "$python" -m venv "$venv"
  # torch and torchvision go first, so that no other package's open range picks a different build.
  torch="$(grep -E '^torch(vision)?==' "$root/constraints.txt" | xargs)"
  if ! "$bin/python" -m pip install --quiet $torch; then
    echo "error: $torch could not be installed. It has no build for Intel Macs or for macOS 13 and older." >&2
    exit 1
  fi
  if [ "$bin" != "$venv/bin" ]; then
    echo "On Windows this torch runs on the CPU only. For a GPU, install its CUDA build from pytorch.org into .venv." >&2
  fi
  (cd "$root" && "$bin/python" -m pip install --quiet --constraint constraints.txt --editable ".[quickstart,quantize,dev]")
  echo "$wanted" >"$venv/.installed"
fi
export PATH="$bin:$PATH"
