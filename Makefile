# Every target sets up what it needs in .venv, or in .venv-sycl, .venv-cuda or .venv-clients for those.
# ARGS goes to pytest, the fuzzer or the benchmark, and BACKEND to the benchmark.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
BACKEND ?= auto
SYCL_VENV ?= .venv-sycl
SYCL_BUILD ?= build/sycl
DPCPP ?= $(SYCL_VENV)/dpcpp
CLIENTS_VENV ?= .venv-clients
CUDA_VENV ?= .venv-cuda
CUDA_BUILD ?= build/cuda
INTEL_GPU ?= level_zero:gpu
# The interpreters for the wheels. Those that are not set come from conda-forge.
PYTHON_311 ?= build/python3.11/bin/python
PYTHON_312 ?= build/python3.12/bin/python
PYTHON_NEWEST ?= build/python3.15/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)

CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
DOCS_SOURCES = README.md CHANGELOG.md docs benchmarks examples models notebooks
XDIST = -n auto --maxprocesses 8 --dist worksteal

.PHONY: build demo docs test lint format notebooks test-install bench bench-models bench-cliffs clean
.PHONY: figures bench-inference bench-static-int8 bench-language
.PHONY: build-sycl test-sycl test-sycl-all test-install-sycl test-install-oneapi test-intel-gpu check-intel-gpus
.PHONY: build-cuda test-cuda sanitize-cuda bench-cuda bench-cuda-models
.PHONY: dist test-wheels test-newest-jax test-flax test-docs fuzz test-slow test-large
.PHONY: test-clients bench-clients
.PHONY: check release-check set-up-build set-up-sycl-build set-up-checks

# The extension lands beside the Python sources, so the checkout imports as it is.
build: $(BUILD)/build.ninja
	cmake --build $(BUILD)
	cmake --install $(BUILD) --prefix .

demo: build $(VENV)/examples.group
	python -m examples.demo

test: build $(VENV)/test.group
	python -m pytest -m "not slow" $(XDIST) $(ARGS)

test-slow: build $(VENV)/test.group
	python -m pytest -m slow $(XDIST) $(ARGS)

test-large: build $(VENV)/test.group
	python -m pytest tests/limits/large_arrays.py $(ARGS)

test-flax: build $(VENV)/test.group
	bash tests/enabling/flax_suite.sh $(ARGS)

test-clients: build $(CLIENTS_VENV)/clients.group
	$(CLIENTS_VENV)/bin/python -m pytest tests/clients/recipes.py $(ARGS)

# 300,000 operations, and 5,000 programs. `--cases` counts for each backend.
fuzz: build $(VENV)/test.group
	python -m tests.fuzz --backends native --cases 240000 $(ARGS)
	python -m tests.fuzz --backends xla,auto --cases 2500 $(ARGS)
	python -m tests.fuzz --attention --backends native --cases 30000 $(ARGS)
	python -m tests.fuzz --norms --backends native --cases 15000 $(ARGS)
	python -m tests.fuzz --groups --backends native,xla --cases 5000 $(ARGS)
	python -m tests.fuzz --whole --backends native --cases 1500 $(ARGS)
	python -m tests.fuzz --whole --backends auto --seed 1500 --cases 1500 $(ARGS)
	python -m tests.fuzz --frozen --backends native --cases 1000 $(ARGS)
	python -m tests.fuzz --frozen --backends auto --seed 1000 --cases 1000 $(ARGS)
	python -m pytest --quiet $(XDIST) tests/fuzz/whole/planted_faults.py
	python -m pytest --quiet $(XDIST) tests/transform/blocks/every_attention_spelling.py

lint: $(VENV)/lint.group $(VENV)/test.group
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mypy
	lint-imports --no-logo

format: $(VENV)/lint.group
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CXX_FILES)

docs: $(VENV)/docs.group
	rm -rf build/pages
	mkdir -p build/pages
	ln -s $(addprefix ../../,$(DOCS_SOURCES)) build/pages
	mkdocs build

notebooks: build $(VENV)/notebooks.group
	python -m notebooks.run

test-install: $(VENV)/build.group $(PYTHON_NEWEST)
	bash tests/release/install.sh $(abspath $(PYTHON_NEWEST))

test-docs: build $(VENV)/bench.group
	python -m tests.release.doc_examples

# The wheels are built from the sdist, and tagged for the oldest C library that they run with.
dist: $(VENV)/release.group $(PYTHON_311) $(PYTHON_312)
	rm -rf dist build/wheels
	python -m build --quiet --sdist
	for interpreter in $(PYTHON_311) $(PYTHON_312); do \
		python -m pip --python $$interpreter wheel --quiet --no-deps --wheel-dir build/wheels \
			-Cbuild-dir=build/wheel dist/*.tar.gz || exit; \
	done
	auditwheel repair --wheel-dir dist build/wheels/*.whl

test-wheels: dist $(PYTHON_NEWEST)
	python -m pytest --quiet --noconftest tests/release/distributions.py
	abi3audit --strict --summary dist/*-abi3-*.whl
	twine check --strict dist/*
	cibuildwheel --platform linux --print-build-identifiers
	bash tests/release/wheels.sh $(abspath $(PYTHON_311) $(PYTHON_312) $(PYTHON_NEWEST))
	bash tests/release/newest_jax.sh $(abspath $(PYTHON_312)) --quiet tests/compat tests/release/exported

test-newest-jax: dist
	bash tests/release/newest_jax.sh $(abspath $(PYTHON_312)) $(XDIST) $(ARGS)

ifeq ($(filter sycl onednn,$(BACKEND)),)
bench: build $(VENV)/bench.group
	python -m benchmarks --backend $(BACKEND) $(ARGS)
else
bench: build build-sycl $(SYCL_VENV)/bench.group
	$(SYCL_VENV)/bin/python -m benchmarks --backend $(BACKEND) $(ARGS)
endif

bench-models: build $(VENV)/bench.group
	python -m benchmarks.models $(ARGS)

bench-inference: build $(VENV)/inference.group
	python -m benchmarks.inference $(ARGS)

bench-static-int8: build $(VENV)/inference.group
	python -m benchmarks.static_int8 $(ARGS)

bench-language: build $(VENV)/inference.group
	python -m benchmarks.language $(ARGS)

figures: build $(VENV)/inference.group
	python -m benchmarks.figures $(ARGS)

bench-clients: build $(CLIENTS_VENV)/clients.group
	$(CLIENTS_VENV)/bin/python -m benchmarks.clients $(ARGS)

bench-cliffs: build
	python -m benchmarks.cliffs $(ARGS)

build-sycl: $(SYCL_BUILD)/build.ninja
	$(SYCL_VENV)/bin/cmake --build $(SYCL_BUILD) --target _sycl
	$(SYCL_VENV)/bin/cmake --install $(SYCL_BUILD) --prefix . --component sycl

# The processes share their compiled kernels. On a processor, oneDNN's instruction set is forced, so
# that every machine tests the same kernels.
test-sycl test-sycl-all: export SYCL_CACHE_PERSISTENT = 1
test-sycl test-sycl-all: export SYCL_CACHE_DIR = $(abspath $(SYCL_BUILD))/kernels
test-sycl test-sycl-all: export ONEDNN_MAX_CPU_ISA ?= AVX2
test-sycl: build build-sycl $(SYCL_VENV)/test.group
	$(SYCL_VENV)/bin/python -m pytest --backends sycl,onednn $(XDIST) $(ARGS)
	$(SYCL_VENV)/bin/python -m tests.release.doc_examples --sycl

test-sycl-all: build build-sycl $(SYCL_VENV)/test.group
	$(SYCL_VENV)/bin/python -m pytest --backends sycl,onednn --all-blocks $(XDIST) $(ARGS)
	$(SYCL_VENV)/bin/python -m pytest --backends sycl,onednn $(XDIST) tests/sycl/networks.py

test-install-sycl: $(DPCPP)/bin/icpx
	PATH="$$PATH:$(abspath $(DPCPP))/bin" bash tests/release/install_sycl.sh

test-install-oneapi: $(DPCPP)/bin/icpx
	bash tests/release/install_oneapi.sh $(abspath $(DPCPP))

# Stops at once if there is no such device.
test-intel-gpu: export ONEAPI_DEVICE_SELECTOR = $(INTEL_GPU)
test-intel-gpu: build build-sycl $(SYCL_VENV)/test.group
	JAX_XPU_DNN_BACKEND=sycl $(SYCL_VENV)/bin/python -m jax_xpu_dnn info
	$(MAKE) test-sycl-all
	$(SYCL_VENV)/bin/python -m benchmarks --backend sycl --peers jax
	$(SYCL_VENV)/bin/python -m benchmarks --backend onednn --peers jax

check-intel-gpus: $(DPCPP)/bin/icpx
	bash tests/sycl/compile_for_gpus.sh $(abspath $<) build/intel-gpus --no-default-config \
		--gcc-install-dir=$(dir $(shell $(CXX) -print-libgcc-file-name))

build-cuda: $(CUDA_BUILD)/build.ninja
	cmake --build $(CUDA_BUILD) --target _cuda
	cmake --install $(CUDA_BUILD) --prefix . --component cuda

# These four stop at once if there is no NVIDIA GPU.
test-cuda sanitize-cuda bench-cuda bench-cuda-models: export JAX_PLATFORMS = cuda,cpu
test-cuda sanitize-cuda bench-cuda bench-cuda-models: build build-cuda $(CUDA_VENV)/cuda.group

test-cuda:
	$(CUDA_VENV)/bin/python -m pytest --backends native,xla $(XDIST) $(ARGS)

sanitize-cuda:
	bash tests/cuda/sanitize.sh $(CUDA_VENV)/bin/python $(ARGS)

bench-cuda: $(CUDA_VENV)/bench.group
	$(CUDA_VENV)/bin/python -m benchmarks.gpu $(ARGS)

bench-cuda-models: $(CUDA_VENV)/bench.group
	$(CUDA_VENV)/bin/python -m benchmarks.gpu_models $(ARGS)

include tests/native/checks.mk

check:
	+bash tools/check.sh

# The steps of `check` that install.
set-up-build: $(VENV)/build.group
set-up-sycl-build: $(SYCL_VENV)/build.group
set-up-checks: $(addprefix $(VENV)/,$(addsuffix .group,bench notebooks test examples lint docs release))
set-up-checks: $(SYCL_VENV)/test.group $(PYTHON_311) $(PYTHON_312) $(PYTHON_NEWEST)

release-check:
	+NATIVE_CASES=20000 bash tools/check.sh --release

clean:
	rm -rf build dist jax_xpu_dnn/*.so

# Arguments: the environment and the build folder.
configure = PATH="$(abspath $1)/bin:$$PATH" cmake -S . -B $2 -G Ninja -DCMAKE_BUILD_TYPE=Release \
	-DJAX_XPU_DNN_DEVELOP=ON -DPython_EXECUTABLE=$(abspath $1)/bin/python

$(BUILD)/build.ninja: | $(VENV)/build.group
	$(call configure,$(VENV),$(BUILD))

$(SYCL_BUILD)/build.ninja: | $(SYCL_VENV)/sycl.group $(DPCPP)/bin/icpx
	$(call configure,$(SYCL_VENV),$(SYCL_BUILD)) -DJAX_XPU_DNN_SYCL=ON \
		-DICPX=$(abspath $(DPCPP))/bin/icpx

$(CUDA_BUILD)/build.ninja: | $(VENV)/build.group
	$(call configure,$(VENV),$(CUDA_BUILD)) -DJAX_XPU_DNN_CUDA=ON

# Arguments: a package, and the variable that names another copy of it.
define from_conda_forge
$(if $(shell command -v micromamba),,$(error $1 comes from conda-forge: install micromamba, or set $2))
micromamba create --yes --quiet --prefix $(abspath $(@D)/..) --override-channels --channel conda-forge $1
endef

$(DPCPP)/bin/icpx:
	$(call from_conda_forge,dpcpp_linux-64=2025.1,DPCPP to a folder that has that release as bin/icpx)

build/python%/bin/python:
	$(call from_conda_forge,python=$*,the PYTHON_ variables of the Makefile)

# One stamp for each dependency group of pyproject.toml. The build group goes first: it pins jaxlib.
$(addsuffix /build.group,$(VENV) $(SYCL_VENV) $(CUDA_VENV) $(CLIENTS_VENV)): pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --group build
	touch $@

define install_group
$(@D)/bin/python -m pip install --quiet --group build --group $*
touch $@
endef

$(VENV)/%.group: $(VENV)/build.group
	$(install_group)

$(SYCL_VENV)/%.group: $(SYCL_VENV)/build.group
	$(install_group)

$(CUDA_VENV)/%.group: $(CUDA_VENV)/build.group
	$(install_group)

$(CLIENTS_VENV)/%.group: $(CLIENTS_VENV)/build.group
	$(install_group)
