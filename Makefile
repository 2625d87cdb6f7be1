PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint requirements.lock
PROGRAMS := $(CURDIR)/.venv/programs
# Beside llama.cpp, Ollama would load that one's ggml libraries, and crash.
OLLAMA := $(CURDIR)/.venv/ollama
export PATH := $(PATH):$(OLLAMA)/bin:$(PROGRAMS)/bin
EVERYTHING := '.[dask,datasets,gguf,int8,mlflow,s3,serve,tensorboard,torchao,transformers,wandb,dev]'
DRY_TORCH ?= 2.14.1
DRY_VENV := build/gpu-dry/venv-$(DRY_TORCH)
GPU_PYTHON_VERSION ?= 3.12
# What a machine set up for PyTorch and transformers usually lacks.
GPU_WHEELS ?= pydantic pydantic-core annotated-types typing-inspection typing-extensions tomli-w rensa loky cloudpickle torchao

.PHONY: demo test quick lint benchmark gpu gpu-wheels gpu-dry programs lock

demo: .venv/product
	$(BIN)/forerun train

# One thread for each of two workers: tiny models gain nothing from more. No GPU, since tests compare bits.
test: .venv/everything
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 $(ARGS)

quick:
	$(MAKE) test ARGS='-m "not slow" $(ARGS)'

lint: .venv/everything
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --no-cache --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/everything
	$(PIP) --editable '.[benchmark]'
	$(BIN)/python -m benchmarks $(ARGS)

# In the machine's own Python, with its own CUDA build of torch. Nothing is downloaded.
gpu:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu-site wheels/*.whl)
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu-site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(ARGS)

# Run it beforehand on a machine with a network, and copy wheels/ along with the repository.
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --constraint requirements.lock --no-deps --only-binary :all: --dest wheels \
		--python-version $(GPU_PYTHON_VERSION) --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 $(GPU_WHEELS)

gpu-dry: $(DRY_VENV)/ready
	$(DRY_VENV)/bin/python -m benchmarks.gpu_dry $(ARGS)

# The lock holds a CPU build of torch. All else stays as locked.
$(DRY_VENV)/ready: requirements.lock pyproject.toml
	$(PYTHON) -m venv $(DRY_VENV)
	grep -v -E '^(torch|setuptools)==' requirements.lock > $(DRY_VENV)/constraints.txt
	$(DRY_VENV)/bin/pip install --quiet --no-compile --constraint $(DRY_VENV)/constraints.txt torch==$(DRY_TORCH) --editable '.[torchao]'
	touch $@

# Real servers for some tests, from conda-forge. Needs micromamba.
programs: | .venv/product
	test -x $(PROGRAMS)/bin/weed -a -x $(PROGRAMS)/bin/llama-server || \
		micromamba create --quiet --yes --prefix $(PROGRAMS) --channel conda-forge seaweedfs 'llama.cpp=*=cpu*'
	test -x $(OLLAMA)/bin/ollama || \
		micromamba create --quiet --yes --prefix $(OLLAMA) --channel conda-forge 'ollama=*=cpu*'

# torch comes first and alone, so that no other package chooses its build.
.venv/product: requirements.lock pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/everything: .venv/product
	$(PIP) --editable $(EVERYTHING)
	touch $@

# Takes the newest release of everything but torch.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet torch==2.13.0
	build/lock/bin/pip install --quiet --editable $(EVERYTHING) --editable '.[benchmark]'
	build/lock/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock
