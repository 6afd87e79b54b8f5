#!/bin/bash
# Compiles every SYCL kernel ahead of time for three families of Intel GPUs, with none at hand.
# Fails if the GPU compiler rejects a kernel, or spills its registers.
#
# usage: compile_for_gpus.sh ICPX WORK_DIR [flags for icpx]
# Needs Debian's apt and keyring: the GPU compiler is fetched into WORK_DIR, and nothing installed.
set -euo pipefail

icpx=$1
work=$(realpath -m "$2")
shift 2
csrc=$(realpath "$(dirname "$0")/../../csrc")

# Older releases do not know these GPUs, so it comes from Debian unstable, with that one's libc.
fetch_ocloc() {
  local apt=$work/apt root=$work/root
  local libraries=$root/usr/lib/x86_64-linux-gnu
  mkdir -p "$apt"/{lists,archives}/partial "$work/bin"
  local mirror
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\|/debian/$|p')
  [[ $mirror ]] || { echo "apt's sources name no Debian mirror to fetch ocloc from" >&2; exit 1; }
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
    "${mirror%%$'\n'*} sid main" > "$apt/sources.list"
  local private=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$apt/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$apt"
    -o Debug::NoLocking=true)
  apt-get "${private[@]}" update
  apt-get "${private[@]}" install --download-only --no-install-recommends \
    intel-ocloc libigc2 libigdfcl2
  for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
  printf '#!/bin/bash\nexec %q --library-path %q %q "$@"\n' "$libraries/ld-linux-x86-64.so.2" \
    "$libraries" "$(find "$root/usr/bin" -type f -name 'ocloc*')" > "$work/bin/ocloc"
  chmod +x "$work/bin/ocloc"
}

# Names the kernels that spill, from the notes in the binary: the compiler warns of only some.
# The second argument matches the forms of kernels that this family never runs (platform.h).
spills() {
  strings "$1" | awk -v unused="$2" '/^  - name:/ { kernel = $3 }
    /spill_size:/ && kernel !~ unused { print kernel " spills " $2 " bytes"; found = 1 }
    END { exit !found }' | c++filt
}

[[ -x $work/bin/ocloc ]] || fetch_ocloc
export PATH=$work/bin:$PATH
compile=("$icpx" "$@" -fsycl -fsycl-targets=spir64_gen -fsycl-device-code-split=per_kernel
  -fno-sycl-instrument-device-code -fno-sycl-id-queries-fit-in-int -fp-model=precise -O2 -fPIC)

mkdir -p "$work/objects"
general=()
for source in "$csrc"/gpu/*.cc "$csrc"/gpu/*/*.cc "$csrc"/sycl/microkernels/xmx_*.cc; do
  object=$work/objects/$(basename "$source" .cc).o
  "${compile[@]}" -std=c++20 -DNDEBUG -I"$csrc" -c "$source" -o "$object"
  [[ $source == */xmx_*.cc ]] || general+=("$object")
done

status=0
for target in bmg:16 pvc:16 acm-g10:8; do
  device=${target%:*} lanes=${target#*:}
  log=$work/$device.log
  if ((lanes == 16)); then unused=OnNarrowGpus; else unused=OnWideGpus; fi
  if "${compile[@]}" -shared -Xs "-device $device" "${general[@]}" "$work/objects/xmx_$lanes.o" \
    -o "$work/$device.so" &> "$log" && ! spills "$work/$device.so" "$unused|WithUsualRegisters"; then
    echo "$device: $(grep -c 'Build succeeded' "$log") kernels compiled, and none spills"
  else
    grep -v -e '^Compilation from IR' -e '^Build succeeded' -e '^warning: in kernel' -e '^$' "$log" || true
    echo "$device: a kernel was rejected, or spills"
    status=1
  fi
done
exit $status
