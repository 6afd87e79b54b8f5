#!/usr/bin/env bash
# Installs the package from the checkout and from a git URL, and uses it elsewhere.
source "$(dirname "$0")/common.sh"

new_environment python3 "$checkout"
use_package

pip uninstall --yes jax_xpu_dnn
pip install "git+file://$checkout"
use_package
