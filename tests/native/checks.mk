# The CPU kernels and handlers under sanitizers, on Arm and from Clang. On Debian these need the
# packages clang, libclang-rt-dev, g++-aarch64-linux-gnu and qemu-user.
NATIVE_BUILD ?= build/native
# Random problems. The slower configurations run a part of them, and smaller ones.
NATIVE_CASES ?= 2000
CLANG ?= clang++

.PHONY: test-native test-guarded test-asan test-tsan test-aarch64 test-clang

test-native: test-guarded test-asan test-tsan test-aarch64

# Arguments: a name, CMake's options, the divisor of NATIVE_CASES, and what runs the program.
# The program prints each call before it makes it, so the last line names one that failed.
define check_natively
cmake -S tests/native -B $(NATIVE_BUILD)-$1 -G Ninja --log-level=WARNING $2 \
	-DJAXLIB_DIR="$$(python -c 'import jaxlib; print(jaxlib.__path__[0])')"
cmake --build $(NATIVE_BUILD)-$1
$4 $(NATIVE_BUILD)-$1/native_checks $$(( ($(NATIVE_CASES) + $3 - 1) / $3 )) \
	> $(NATIVE_BUILD)-$1/calls.txt || { tail -n 1 $(NATIVE_BUILD)-$1/calls.txt; false; }
endef

# With these sanitizers, an optimized or inlined set of kernels takes minutes to compile, so the two
# attributes that force inlining become a harmless one.
ASAN_FLAGS = -O0 -Dalways_inline=hot -Dflatten=hot -g1 -D_GLIBCXX_ASSERTIONS \
	-fsanitize=address,undefined -fno-sanitize-recover=all
ASAN_CMAKE = -DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_CXX_FLAGS="$(ASAN_FLAGS)" -DMOST_WORK=2000000 \
	-DWITHOUT_AVX512=$(if $(shell grep -m 1 avx512vl /proc/cpuinfo),OFF,ON)
# Threads share out their work in the same way on every instruction set.
TSAN_CMAKE = -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=thread" -DWITHOUT_AVX2=ON -DMOST_WORK=4000000
AARCH64_CMAKE = -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_BUILD_TYPE=Release \
	-DCMAKE_EXE_LINKER_FLAGS=-static -DMOST_WORK=2000000

# With the compiler and the flags of the extension.
test-guarded: $(VENV)/build.group
	$(call check_natively,guarded,-DCMAKE_BUILD_TYPE=Release,1)

test-asan: $(VENV)/build.group
	$(call check_natively,asan,$(ASAN_CMAKE),20)

test-tsan: $(VENV)/build.group
	$(call check_natively,tsan,$(TSAN_CMAKE),20,TSAN_OPTIONS=halt_on_error=1)

test-aarch64: $(VENV)/build.group
	$(call check_natively,aarch64,$(AARCH64_CMAKE),20,qemu-aarch64 -cpu max)

# Optimized, with every instruction set, and then the extension itself.
test-clang: $(VENV)/build.group
	$(call check_natively,clang,-DCMAKE_CXX_COMPILER=$(CLANG) -DCMAKE_BUILD_TYPE=Release,1)
	$(call configure,$(VENV),$(NATIVE_BUILD)-clang-extension) -DCMAKE_CXX_COMPILER=$(CLANG)
	cmake --build $(NATIVE_BUILD)-clang-extension
	cd $(NATIVE_BUILD)-clang-extension && python -c 'import _cpu'
