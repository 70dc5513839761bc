#!/usr/bin/env bash
# Installs the library that `make test` built, and builds and runs the C++ example against it.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
export PATH="$project/.venv/bin:$PATH"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

cmake --install "$project/build/make" --prefix prefix > /dev/null
cmake -S "$project/examples/cpp" -B example -G Ninja -DCMAKE_PREFIX_PATH="$scratch/prefix" > /dev/null
cmake --build example
diff <(example/example) <(echo "1 1.5 2 4 4.5")
echo "The C++ package works."
