PYTHON ?= python3
VENV := .venv
READY := $(VENV)/.ready
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# The tests start hundreds of processes, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow test-zoo test-early test-oldest test-gpu lint demo bench

test: $(READY)
	$(VENV)/bin/pytest -n 3 --dist loadfile -m "not slow"

test-slow: $(READY)
	$(VENV)/bin/pytest -n 2 --dist loadfile -m slow

test-zoo: $(READY)
	PYTHONPATH=tests $(VENV)/bin/python -m zoo $(ARGS)

test-early: $(READY)
	bash .ci/early

test-oldest:
	bash .ci/oldest $(ARGS)

test-gpu: $(READY)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e ".[bench]"
	$(VENV)/bin/pytest -m gpu
	$(VENV)/bin/python -m benchmarks.gpu $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

demo: $(READY)
	bash examples/demo.sh $(ARGS)

bench: $(READY)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e ".[bench]"
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e ".[cloud,hub,dev]"
	touch $@
