# Each target makes its own environment on first use. Set PYTHON to choose the interpreter.

has_version = $(shell $(1) -c 'import sys; sys.version_info >= $(2) and print(sys.executable)' 2>/dev/null)
find_python = $(firstword $(foreach each,$(2),$(call has_version,$(each),$(1))))
exact_python = $(or $(call find_python,(3, 11),python$(1) $(wildcard $(HOME)/.pyenv/versions/$(1).*/bin/python)),\
	$(error This check needs Python $(1). Put python$(1) on PATH))

# The compiled kernels need Python 3.12, so look for it wherever they are wanted.
NEWER_PYTHON ?= $(call find_python,(3, 12),python3 python3.12 python3.13 python3.14 \
	$(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin/python))
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
PYTHON ?= $(or $(if $(GPU),$(NEWER_PYTHON)),$(call find_python,(3, 11),python3 python3.11),$(NEWER_PYTHON))
# CUDA 13 needs driver 580 and a card from Turing on.
CUDA ?= $(if $(GPU),$(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
	| awk -F, 'NR == 1 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda" : "cuda12" }'))
VENV ?= .venv
BIN := $(VENV)/bin
UV := .venv-uv/bin/uv
WORKERS := -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all lint docs lower lower-all installs wheel tunix benchmark

demo: $(VENV)/with-models
	$(BIN)/python -m fusedjax.demo $(ARGS)

test lower: SAMPLE := --quick

test test-all: $(VENV)/with-test
	$(BIN)/python -m pytest $(WORKERS) $(SAMPLE) $(ARGS)

lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lower_in = TRITON_INTERPRET=0 JAX_PLATFORMS=cpu $(1)/bin/python -m pytest $(WORKERS) $(SAMPLE) \
	--confcutdir tests/lowering tests/lowering/test_lowering.py

# The self-check's cases launch every kernel, so they are enough to try a second assembler.
lower lower-all: .venv-lower/ready .venv-lower-cuda12/ready .venv-lower-oldest/ready
	$(call lower_in,.venv-lower) -k 'not self_check'
	$(call lower_in,.venv-lower-cuda12) -k self_check
	$(call lower_in,.venv-lower-oldest) -k 'compiles and 90'

installs:
	$(MAKE) --jobs 2 --output-sync install-3.13 install-3.12 install-3.11 install-lowest

install-3.%: wheel
	.ci/check_install $(UV) dist/*.whl $(call exact_python,3.$*) highest

install-lowest: wheel
	.ci/check_install $(UV) dist/*.whl $(call exact_python,3.11) lowest-direct

wheel: $(UV)
	$(UV) build --quiet --wheel --clear

# The root conftest.py is named as a plugin, since the one in tests/ needs PyTorch.
tunix: .venv-tunix/ready
	JAX_PLATFORMS=cpu .venv-tunix/bin/python -m pytest -p conftest --confcutdir tests/integrations/tunix \
		tests/integrations/tunix $(ARGS)

# PyTorch pins an older Triton, under which the kernels cannot use Hopper's descriptors.
benchmark: $(VENV)/with-benchmarks
	$(BIN)/pip install --quiet --no-deps triton==3.9.0
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "fusedjax needs Python 3.11 or newer. Set PYTHON to one." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*$(CUDA:%=,%)]'
	@touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv-lower/ready: RESOLVE := --extra cuda
.venv-lower-cuda12/ready: RESOLVE := --extra cuda12
.venv-lower-oldest/ready: RESOLVE := --extra cuda12 --resolution lowest-direct
# What the extra installs, less its gigabytes of libraries: the plugin and ptxas compile kernels.
.venv-lower/ready .venv-lower-cuda12/ready .venv-lower-oldest/ready: pyproject.toml | $(UV)
	@test -n "$(NEWER_PYTHON)" || { echo "Lowering needs Python 3.12. Set NEWER_PYTHON to one." >&2; exit 1; }
	$(UV) venv --quiet --clear --python $(NEWER_PYTHON) $(@D)
	$(UV) pip compile --quiet --python $(@D) $(RESOLVE) --output-file $(@D)/extra.txt pyproject.toml
	awk '/^nvidia-cuda-nvcc/ || !/^(nvidia-|jax-cuda.*-pjrt)/' $(@D)/extra.txt \
		| $(UV) pip install --quiet --python $(@D) --no-deps --requirement -
	$(UV) pip install --quiet --python $(@D) pytest pytest-xdist
	@touch $@

# Tunix 0.1.8 needs Python 3.12, and a JAX older than 0.11.1.
.venv-tunix/ready: tests/integrations/tunix/requirements.txt
	@test -n "$(NEWER_PYTHON)" || { echo "Tunix needs Python 3.12. Set NEWER_PYTHON to one." >&2; exit 1; }
	$(NEWER_PYTHON) -m venv --clear .venv-tunix
	.venv-tunix/bin/pip install --quiet --no-deps --no-compile --requirement $<
	@touch $@
