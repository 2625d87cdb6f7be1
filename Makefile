PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint requirements.lock
PROGRAMS := $(CURDIR)/.venv/programs
export PATH := $(PATH):$(PROGRAMS)/bin
EVERYTHING := '.[dask,gguf,int8,mlflow,s3,serve,tensorboard,torchao,transformers,dev]'

.PHONY: demo test lint benchmark gpu programs lock

demo: .venv/product
	$(BIN)/forerun train

# One thread for each of two workers: tiny models gain nothing from more. No GPU, since tests compare bits.
test: .venv/everything
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 $(ARGS)

lint: .venv/everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: .venv/everything
	$(BIN)/python -m benchmarks $(ARGS)

# In the machine's own Python, with its own CUDA build of torch. Nothing is downloaded.
gpu:
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu $(ARGS)

# Real servers for some tests, from conda-forge. Needs micromamba.
programs: | .venv/product
	test -x $(PROGRAMS)/bin/weed -a -x $(PROGRAMS)/bin/llama-server || \
		micromamba create --quiet --yes --prefix $(PROGRAMS) --channel conda-forge seaweedfs 'llama.cpp=*=cpu*'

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
	build/lock/bin/pip install --quiet --editable $(EVERYTHING)
	build/lock/bin/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock
