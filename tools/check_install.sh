#!/usr/bin/env bash
# Uses Foveal as its users do, outside the checkout: the wheel, built from the sdist, in a clean
# environment; and the installed C++ package. Run it after `make test`, whose build it installs.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
export PATH="$project/.venv/bin:$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python -m build --outdir dist "$project" > build.log 2>&1 || { cat build.log; exit 1; }
python -m venv clean
# JAX is much quicker to install than PyTorch, whose absence this also tests.
clean/bin/pip install --quiet --disable-pip-version-check --no-compile "$(echo dist/*.whl)[flax]"
cp "$project/examples/train_jax.py" .
clean/bin/python train_jax.py --steps 5

cmake --install "$project/build/make" --prefix prefix > /dev/null
cmake -S "$project/examples/cpp" -B example -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" > /dev/null
cmake --build example
diff <(example/example) <(echo "1 1.5 2 4 4.5")
echo "The wheel and the C++ package work."
