#!/usr/bin/env bash
# Runs the test suite on the stable-ABI wheel in dist/, with the newest JAX and Flax.
# usage: newest_jax.sh PYTHON [arguments for pytest]
source "$(dirname "$0")/common.sh"
cp -r "$checkout"/{README.md,pyproject.toml,docs,examples} .

new_environment "$1" --upgrade pip
# The nnx of Flax 0.12.12 does not import on jax 0.12.2.
pip install --group test 'jax!=0.12.2' "$checkout"/dist/*-cp312-abi3-*.whl
use_package
"$python" -m pytest --ignore tests/cuda "${@:2}"
