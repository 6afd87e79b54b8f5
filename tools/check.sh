#!/usr/bin/env bash
# `make check`: sets up and builds everything, runs every check, and prints each step's duration.
# Few steps keep all cores busy, so two lists of them run side by side.
# usage: check.sh [--release], which adds the slow steps of `make release-check`
set -euo pipefail
logs=build/logs
rm -rf $logs
mkdir -p $logs

# Makes each target in turn, even after a failure. A step's output appears when it ends.
steps() {
  for target; do
    local start=$SECONDS result=passed line
    make --no-print-directory "${built[@]}" "$target" &> "$logs/$target.log" || result=FAILED
    line=$(printf '%-24s %s %5d s' "$target" $result $((SECONDS - start)))
    flock $logs cat "$logs/$target.log" - <<< "== $line"
    echo "$line" >> $logs/summary
  done
}

# Arguments: two lists of targets.
side_by_side() {
  { steps $1 >&3 | steps $2; } 3>&1 # Unlike a background job, a pipeline stops at Ctrl-C.
}

exit_if_failed() {
  if grep -q FAILED $logs/summary; then exit 1; fi
}

trap 'printf "\n%s\n%d s in all\n" "$(cat $logs/summary)" $SECONDS' EXIT

built=()
side_by_side "set-up-build" "set-up-sycl-build"
exit_if_failed
side_by_side "build build-cuda" "set-up-checks build-sycl"
exit_if_failed

# No file may change under a running test. The first list has the steps that use every core.
built=(--assume-old={build,build-sycl})
side_by_side "test test-slow test-sycl test-guarded test-asan test-tsan test-aarch64" \
  "lint docs test-wheels test-install test-docs demo test-install-sycl"

# PyTorch's threads spin while they wait for each other, so the notebooks get the machine alone.
side_by_side notebooks ""

if [ "${1:-}" = --release ]; then
  built+=(--assume-old=dist)
  side_by_side "test-newest-jax test-sycl-all fuzz" \
    "test-clients test-flax test-large test-clang check-intel-gpus test-install-oneapi"
fi
exit_if_failed
