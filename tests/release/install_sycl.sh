#!/usr/bin/env bash
# Installs the package with its SYCL extension as docs/sycl.md says, and uses it elsewhere.
# Needs icpx on the PATH.
source "$(dirname "$0")/common.sh"

new_environment python3 "$checkout[sycl]" -Ccmake.define.JAX_XPU_DNN_SYCL=ON

run() { env --ignore-environment "$python" "$@"; }
run -m jax_xpu_dnn info
for backend in sycl onednn; do
  run -m tests.release.use_package --backend $backend --only depthwise
done

echo "without the CPU driver"
rm env/lib/libintelocl.so
run -m jax_xpu_dnn info | grep -E '^sycl +(unavailable: no SYCL device|our kernels)'

echo "without the runtime"
pip uninstall --yes onednn intel-sycl-rt
run -m jax_xpu_dnn info | grep -E '^sycl +unavailable: the SYCL runtime did not load'
run -m tests.release.use_package
