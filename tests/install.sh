#!/usr/bin/env bash
# Installs the package from the checkout, from a wheel and from a git URL, and uses it elsewhere.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m venv env
pip() { env/bin/python -m pip --quiet "$@"; }
pip wheel --no-deps --wheel-dir wheels "$checkout"

for source in wheels/*.whl "$checkout" "git+file://$checkout"; do
  echo "installing $source"
  pip install "$source"
  env/bin/python -m jax_xpu_dnn info
  JAX_XPU_DNN_BACKEND=native env/bin/python - <<'PYTHON'
import numpy as np
import jax_xpu_dnn as xdnn

assert "site-packages" in xdnn.__file__
x, w = np.ones((1, 5, 5, 8), np.float32), np.ones((3, 3, 8, 4), np.float32)
np.testing.assert_array_equal(xdnn.convolution(x, w), np.full((1, 3, 3, 4), 72))
PYTHON
  pip uninstall --yes jax_xpu_dnn
done
