.DEFAULT_GOAL := help
.PHONY: help setup sweep quick test lint ui report profile benchmark
DIR ?= $(or $(lastword $(sort $(wildcard sweeps/*))),reports/reference)

ifeq ($(origin PYTHON),command line)
# An existing environment is used as it is: this checkout is put on its path, and nothing is installed.
PY := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
setup:
else
PY := .venv/bin/python
setup: .venv/installed  ## Make .venv with the locked versions (PYTHON=... on any target uses that environment instead)
endif
# -P keeps this folder off the path, where kernels/ would hide another package of that name.
RUN := $(PY) -P -m

.venv/installed: pyproject.toml constraints.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

sweep: setup  ## Build, judge and time every variant; log to MLflow; write the report (ARGS='experiment=smoke')
	@set -f; exec env $(RUN) fuselab sweep $(ARGS)

ui: setup  ## Serve MLflow on loopback and print a link to the runs
	@set -f; exec env $(RUN) fuselab ui $(ARGS)

report: setup  ## Rebuild the report of the newest sweep, or of DIR=...
	@$(RUN) fuselab report $(or $(ARGS),$(DIR))

profile: setup  ## Add Nsight Compute's counters to the newest sweep, or to DIR=... (ARGS='variants=[tuned]')
	@set -f; exec env $(RUN) fuselab profile $(DIR) $(ARGS)

benchmark: setup  ## Time fuselab.nn against plain PyTorch (ARGS='--only attention compiled')
	@$(PY) benchmarks/drop_in.py $(ARGS)

quick: setup  ## Run the quick tests, which cover every layer
	OMP_WAIT_POLICY=PASSIVE $(RUN) pytest -m 'not slow' --numprocesses 2 --dist loadfile $(ARGS)

test: setup  ## Run all the tests; those that need a GPU, nvcc or a browser run where there is one
	$(RUN) pytest $(ARGS)

lint: setup  ## Check style, types and layers
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(PY) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-cache

help:  ## List these targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile | expand -t 9
