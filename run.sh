#!/usr/bin/env bash
# Creates .venv on first use, keeps it in sync with the requirements, and passes its arguments to `earmark`.
set -euo pipefail

checkout=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")" && pwd)
venv=$checkout/.venv

exit_with_error() {
  echo "Error: $*" >&2
  exit 1
}

is_supported_python() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 14))'
}

# The release in .python-version has builds of every extra. pyenv reads that file from the current directory.
find_default_python() (
  cd "$checkout"
  "python$(cat .python-version)" -c 'import sys; print(sys.executable)' || echo python3
) 2>/dev/null

create_environment() {
  local python=${PYTHON:-$(find_default_python)} version
  version=$("$python" --version 2>&1) ||
    exit_with_error "$python was not found. Install Python 3.14 or later, or set PYTHON."
  is_supported_python "$python" ||
    exit_with_error "$python is $version, and Earmark needs 3.14 or later. Set PYTHON, as in: PYTHON=python3.14 $0 dev"
  "$python" -m venv --clear "$venv" >&2 ||
    exit_with_error "Could not create $venv. On Debian and Ubuntu, install python3-venv."
}

# The stamp file is written only after a successful install, so an interrupted install is repeated.
install_package() {
  local extra=$1 stamp=$venv/.installed-$1 expected_checksum
  expected_checksum=$(cat "$checkout/requirements.txt" "$checkout/pyproject.toml" - <<<"$checkout" | cksum)
  [[ $(cat "$stamp" 2>/dev/null) != "$expected_checksum" ]] || return 0
  echo "Installing into $venv. This takes a few minutes, once." >&2
  # pip cannot repair a partly installed package after it was killed.
  if [[ -e $venv/.installing ]] || ! "$venv/bin/python" -m pip --version >/dev/null 2>&1 ||
    ! is_supported_python "$venv/bin/python"; then
    create_environment
  fi
  touch "$venv/.installing"
  local target=$checkout status=0
  [[ $extra == base ]] || target="$checkout[$extra]"
  "$venv/bin/python" -m pip install --quiet --editable "$target" >&2 || status=$?
  ((status > 128)) || rm "$venv/.installing"
  local remedy="Run the same command again."
  [[ $extra != export ]] || remedy+=" If onnxruntime has no build for your Python, install 3.14 and delete $venv first."
  ((status == 0)) || exit_with_error "The install did not finish. $remedy"
  echo "$expected_checksum" >"$stamp"
}

# Serialises concurrent installs if flock is available.
install_with_lock() (
  if command -v flock >/dev/null; then
    exec 9<"$checkout/run.sh"
    flock 9
  fi
  install_package "$1"
)

if [[ ${1:-} == test ]]; then install_with_lock test; else install_with_lock base; fi

# When an extra is missing, earmark restarts this script with EARMARK_INSTALL_EXTRA set to its name.
if [[ -n ${EARMARK_INSTALL_EXTRA:-} ]]; then
  install_with_lock "$EARMARK_INSTALL_EXTRA"
else
  export EARMARK_RUN_SH=$checkout/run.sh
fi
exec "$venv/bin/python" -P -m earmark_cli "$@"
