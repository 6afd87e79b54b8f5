#!/usr/bin/env bash
# Installs the package with its SYCL extension as docs/sycl.md says, and uses it elsewhere.
# Needs icpx on the PATH.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m venv env
pip() { env/bin/python -m pip --quiet "$@"; }
pip install "$checkout[sycl]" -Ccmake.define.JAX_XPU_DNN_SYCL=ON

cat > layer.py <<'PYTHON'
import numpy as np
import jax_xpu_dnn as xdnn

assert "site-packages" in xdnn.__file__
x, w = np.ones((1, 5, 5, 8), np.float32), np.ones((3, 3, 8, 4), np.float32)
np.testing.assert_array_equal(xdnn.convolution(x, w, post_ops="relu"), np.full((1, 3, 3, 4), 72))
PYTHON
run() { env --ignore-environment "$@"; }
run env/bin/python -m jax_xpu_dnn info
for backend in sycl onednn; do
  run JAX_XPU_DNN_BACKEND=$backend env/bin/python layer.py
done

echo "without the CPU driver"
rm env/lib/libintelocl.so
run env/bin/python -m jax_xpu_dnn info | grep -E '^sycl +(unavailable: no SYCL device|our kernels)'

echo "without the runtime"
pip uninstall --yes onednn intel-sycl-rt
run env/bin/python -m jax_xpu_dnn info | grep -E '^sycl +unavailable: the SYCL runtime did not load'
run JAX_XPU_DNN_BACKEND=native env/bin/python layer.py
