#!/usr/bin/env bash
# Builds the sdist and from it the wheel, installs that into a clean environment, and trains there.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv clean
install=(clean/bin/pip install --quiet --disable-pip-version-check --no-compile)
"${install[@]}" build
clean/bin/python -m build --outdir dist "$project" > build.log 2>&1 || { cat build.log; exit 1; }
# JAX is much quicker to install than PyTorch, whose absence this also tests.
"${install[@]}" "$(echo dist/*.whl)[flax]"
cp "$project/examples/train_jax.py" .
clean/bin/python train_jax.py --steps 5
echo "The wheel works."
