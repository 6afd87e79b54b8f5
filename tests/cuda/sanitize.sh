#!/usr/bin/env bash
# Runs every kind of CUDA kernel under compute-sanitizer. Arguments: Python, then any for pytest.
set -euo pipefail
python=$1
shift

# Each buffer is an allocation of its own, so that an access past its end is seen.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
for tool in ${TOOLS:-memcheck racecheck synccheck}; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no --launch-timeout 120 \
    --kernel-name kns=xdnn "$python" -m pytest --backends native -q \
    tests/cuda/test_tuned_{kernels,norms}.py tests/cuda/test_normalized_inputs.py \
    tests/gpu/test_matrix_units.py \
    tests/operations/test_{convolution,matmul,dropout}.py "$@"
done
