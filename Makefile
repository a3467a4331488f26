# Each stack is a virtual environment under .venvs/, built on first use from requirements/<stack>.txt.
PYTHON ?= python3
VENVS ?= .venvs
JOBS ?= 2
PYTEST = -m pytest -n $(JOBS) --dist worksteal $(ARGS)
EVERY_STACK = not gpu and not foundry and not any_stack

.PHONY: demo test test-current test-composer test-legacy test-foundry test-gpu test-nfs lint benchmark
.NOTPARALLEL:

demo: $(VENVS)/current/.ready
	$(<D)/bin/python examples/demo.py

test: test-current test-composer test-legacy

test-current: $(VENVS)/current/.ready
	$(<D)/bin/python $(PYTEST)

test-composer test-legacy: test-%: $(VENVS)/%/.ready
	$(<D)/bin/python $(PYTEST) -m "$(EVERY_STACK)"

test-foundry test-gpu: test-%: $(VENVS)/%/.ready
	$(<D)/bin/python $(PYTEST) -m $* tests/test_$*.py

test-nfs: $(VENVS)/current/.ready
	PYTHONPATH="tests:$$PYTHONPATH" nice $(<D)/bin/python -m nfs $(ARGS)

lint: $(VENVS)/current/.ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy

benchmark: $(VENVS)/gpu/.ready
	$(<D)/bin/python benchmarks/cold_start.py $(ARGS)
	$(<D)/bin/torchrun --standalone --nproc-per-node 2 benchmarks/launch_overhead.py

.PRECIOUS: $(VENVS)/%/.ready
$(VENVS)/%/.ready: requirements/%.txt requirements/tools.txt pyproject.toml
	@$(PYTHON) -c 'import sys; v = sys.version_info[:2]; "$*" in ("current", "gpu") or v <= (3, 12) or sys.exit( \
		"The $* stack needs Python 3.10 to 3.12, not %d.%d. Try: make test PYTHON=python3.12" % v)'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade pip
	$(@D)/bin/python -m pip install --quiet -r requirements/$*.txt -r requirements/tools.txt --editable .
	touch $@
