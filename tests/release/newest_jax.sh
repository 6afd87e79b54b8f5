#!/usr/bin/env bash
# Runs tests on the stable-ABI wheel in dist/, with the newest JAX and Flax.
# usage: newest_jax.sh PYTHON [arguments for pytest]
source "$(dirname "$0")/common.sh"
cp -r "$checkout"/{pyproject.toml,benchmarks,docs,examples,models} .
rm -r tests/cuda tests/release/test_public_api.py # These read the package's sources.

new_environment "$1" --upgrade pip
pip install --group test "$checkout"/dist/*-cp312-abi3-*.whl
use_package

if "$python" -c 'import flax.nnx' 2> /dev/null; then
  "$python" -m pytest "${@:2}"
  exit
fi

# Flax's nnx lags behind JAX at times. Then the files that name it run again, on the JAX before.
status=0
mapfile -t need_nnx < <(grep -rlE --include='test_*.py' '^(from flax import.*nnx|import qwix)' tests)
"$python" -m pytest "${need_nnx[@]/#/--ignore=}" "${@:2}" || status=$?

pip install "jax<$("$python" -c 'import jax; print(jax.__version__)')"
use_package
"$python" -c 'import flax.nnx'
mapfile -t others < <(grep -rLE --include='test_*.py' 'nnx|attention_spellings' tests)
"$python" -m pytest "${others[@]/#/--ignore=}" "${@:2}"
exit $status
