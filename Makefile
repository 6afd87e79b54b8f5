# Every target sets up what it needs in .venv. ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
export PATH := $(abspath $(VENV))/bin:$(PATH)

CXX_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cc')

.PHONY: build demo test lint format notebooks test-install bench bench-models clean

# The extension lands beside the Python sources, so the checkout imports as it is.
build: $(BUILD)/build.ninja
	cmake --build $(BUILD)
	cmake --install $(BUILD) --prefix .

demo: build $(VENV)/examples.group
	python -m examples.demo

test: build $(VENV)/test.group
	python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/lint.group $(VENV)/test.group
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror $(CXX_FILES)
	mypy

format: $(VENV)/lint.group
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CXX_FILES)

notebooks: build $(VENV)/notebooks.group
	python -m notebooks.run

test-install: $(VENV)/build.group
	bash tests/install.sh

bench: build $(VENV)/bench.group
	python -m benchmarks $(ARGS)

bench-models: build $(VENV)/bench.group
	python -m benchmarks.models $(ARGS)

clean:
	rm -rf build dist jax_xpu_dnn/*.so

$(BUILD)/build.ninja: | $(VENV)/build.group
	cmake -S . -B $(BUILD) -G Ninja -DCMAKE_BUILD_TYPE=Release -DJAX_XPU_DNN_DEVELOP=ON \
		-DPython_EXECUTABLE=$(abspath $(VENV))/bin/python

# One stamp for each dependency group of pyproject.toml. The build group goes first: it pins jaxlib.
$(VENV)/build.group: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'pip>=25.1'
	$(VENV)/bin/python -m pip install --quiet --group build
	touch $@

$(VENV)/%.group: $(VENV)/build.group
	$(VENV)/bin/python -m pip install --quiet --group build --group $*
	touch $@
