# `make run` and `make test` set up a virtual environment by themselves.
PYTHON ?= python3
VENV ?= .venv
# pip arguments that install a particular torch first, as in `make test TORCH=torch==2.13.0`.
TORCH ?=
# For example.py or pytest, as in `make run ARGS="--model Qwen/Qwen3-1.7B"`.
ARGS ?=
# Some GPU tests take the whole card, so with one they run one at a time.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)

.PHONY: run test lint

run: $(VENV)/.installed
	$(VENV)/bin/python example.py $(ARGS)

test: $(VENV)/.installed-dev
	$(VENV)/bin/python -m pytest -n $(WORKERS) $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Each marker is written last, so an install that was cut short is tried again.
$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(VENV)/bin/python -m pip install $(TORCH))
	touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml
	$(VENV)/bin/python -m pip install -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.created pyproject.toml
	$(VENV)/bin/python -m pip install -e '.[dev]'
	touch $(VENV)/.installed $@
