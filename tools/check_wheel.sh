#!/usr/bin/env bash
# Builds the sdist and from it the wheel, installs that into a clean environment, and trains there.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv clean
clean/bin/pip install --quiet --disable-pip-version-check --no-compile uv
build() {
  clean/bin/uv build --python clean/bin/python --out-dir dist "$@" > build.log 2>&1 ||
    { cat build.log; exit 1; }
}
build --sdist "$project"
tar --extract --file dist/*.tar.gz
# With the same CMake and relative paths, a compiler cache finds the objects of `make`'s build.
PATH=$project/.venv/bin:$PATH CCACHE_BASEDIR=$scratch build --wheel foveal-*
# JAX is much quicker to install than PyTorch, whose absence this also tests.
clean/bin/uv pip install --quiet --python clean/bin/python "$(echo dist/*.whl)[flax]"
cp "$project/examples/train_jax.py" .
clean/bin/python train_jax.py --steps 5
echo "The wheel works."
