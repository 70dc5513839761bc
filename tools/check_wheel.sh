#!/usr/bin/env bash
# Builds the sdist and from it the wheel, installs that into a clean environment, and trains there.
#
#   check_wheel.sh ENVIRONMENT [PYTHON]
#
# `make test-newest-jax` calls it with uv on the PATH, and goes on in that environment.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
uv venv --quiet --clear --python "${2:-python3}" "$1"
python=$(cd "$1" && pwd)/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

build() {
  uv build --python "$python" --out-dir dist "$@" > build.log 2>&1 || { cat build.log; exit 1; }
}
build --sdist "$project"
tar --extract --file dist/*.tar.gz
# With the same CMake and relative paths, a compiler cache finds the objects of `make`'s build.
CCACHE_BASEDIR=$scratch build --wheel foveal-*
# JAX is much quicker to install than PyTorch, whose absence this also tests.
uv pip install --quiet --python "$python" "$(echo dist/*.whl)[flax]"
cp "$project/examples/train_jax.py" .
"$python" train_jax.py --steps 5
echo "The wheel works."
