#!/usr/bin/env bash
# Checks the wheel, and runs the JAX tests on it with the newest JAX that the extras allow, which
# needs Python 3.12 or later. `make test-newest-jax` calls it with uv on the PATH. Its arguments go
# to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=build/newest-jax

# Prints the version and path of each suitable Python on the PATH or in pyenv.
candidates() {
  local python
  for python in $(compgen -c python3. | grep -E '^python3\.[0-9]+$') \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3; do
    "$python" -c 'import sys
if sys.version_info >= (3, 12): print(sys.version.split()[0], sys.executable)' 2>/dev/null || true
  done
}

python=${NEWER_PYTHON:-$(candidates | sort --version-sort | tail -n 1 | cut -d ' ' -f 2-)}
tools/check_wheel.sh "$environment" "$python"
if [[ -z $python ]]; then
  cat >&2 <<'END'
********************************************************************************
WARNING: THE NEWEST JAX WAS NOT TESTED. It needs Python 3.12 or later, and there
is none on the PATH or in pyenv. Install one, or name it with NEWER_PYTHON=...
********************************************************************************
END
  exit 0
fi

uv pip install --quiet --python "$environment" --requirements pyproject.toml --extra test
"$environment/bin/python" -c 'import flax.nnx, jax, platform
print(f"Python {platform.python_version()}, JAX {jax.__version__}, Flax {flax.__version__}")'
mapfile -t files < <(grep --recursive --files-with-matches --include='test_*.py' 'mark\.jax' tests)
# That table of shapes tests the kernels. The other tables pass each dtype and option through XLA.
"$environment/bin/python" -m pytest --numprocesses logical --maxprocesses 8 --dist loadfile \
  --deselect tests/jax_attention/test_accuracy.py::test_small \
  -m 'jax and not gpu' "${files[@]}" "$@"
