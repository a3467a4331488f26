# Each stack is a virtual environment under .venvs/, built on first use from requirements/<stack>.txt.
PYTHON ?= python3
VENVS ?= .venvs
JOBS ?= 2
STACK ?= current
TESTS = tests
PYTEST = -m pytest -n $(JOBS) --dist worksteal $(ARGS)
ON_CPU = not gpu and not foundry and not launchers and not kernels
EVERY_STACK = $(ON_CPU) and not any_stack

UV = $(VENVS)/uv/bin/uv

# uv compiles no bytecode, so Python must be allowed to keep what it compiles of torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-all test-composer test-legacy test-foundry test-gpu test-nfs test-chaos
.PHONY: test-previous test-kernels test-launchers test-twins test-versions lint benchmark
.NOTPARALLEL:

demo: $(VENVS)/current/.ready
	$(<D)/bin/python examples/demo.py

test: $(VENVS)/current/.ready
	$(<D)/bin/python $(PYTEST) -m "$(ON_CPU) and not slow"

test-slow: $(VENVS)/current/.ready $(VENVS)/servers
	$(<D)/bin/python $(PYTEST) -m "$(ON_CPU) and slow"

test-all: test test-slow test-composer test-legacy test-previous test-kernels

# The stack between the newest and the oldest runs what only it can, and the tests that run on every version.
test-composer: TESTS = tests/callbacks/test_composer.py tests/callbacks/test_transformers.py \
	tests/core/guards/test_streaming.py tests/core/test_old_pickles.py tests/end_to_end/test_docs.py \
	tests/end_to_end/test_examples.py tests/end_to_end/test_fallbacks.py tests/end_to_end/test_twins.py \
	tests/core/archive/test_forks.py tests/core/compilers/inductor/graphs tests/core/compilers/inductor/test_codecache.py \
	tests/other_compilers/test_cpp.py \
	$(shell PYTHONPATH=tests $(PYTHON) -c 'from versions.core import TESTS; print(*TESTS)')

test-composer test-legacy: test-%: $(VENVS)/%/.ready
	$(<D)/bin/python $(PYTEST) -m "$(EVERY_STACK)" $(TESTS)

test-previous: $(VENVS)/previous/.ready
	$(<D)/bin/python $(PYTEST) -m "$(ON_CPU)" -k "stocks_code or from_one_process" tests/end_to_end/test_devices.py

test-foundry: $(VENVS)/foundry/.ready
	$(<D)/bin/python $(PYTEST) -m foundry tests/callbacks/test_foundry.py

test-launchers: $(VENVS)/launchers/.ready
	$(<D)/bin/python $(PYTEST) -m launchers tests/end_to_end/test_launchers.py tests/end_to_end/test_auto.py

test-kernels: $(VENVS)/kernels/.ready
	$(<D)/bin/python $(PYTEST) -m kernels tests/other_compilers tests/end_to_end/test_fallbacks.py

GPU_TESTS = tests/end_to_end/test_gpu.py tests/end_to_end/test_gpu_autotune.py tests/end_to_end/test_gpu_devices.py \
	tests/end_to_end/test_cold_start.py tests/end_to_end/test_graphs.py tests/end_to_end/test_devices.py \
	tests/callbacks/test_transformers.py

test-gpu: $(VENVS)/gpu/.ready
	$(<D)/bin/python $(PYTEST) -m "gpu and not whole_gpu" $(GPU_TESTS)
	$(<D)/bin/python -m pytest -m whole_gpu $(GPU_TESTS)

test-nfs: $(VENVS)/$(STACK)/.ready
	PYTHONPATH="tests:$$PYTHONPATH" nice $(<D)/bin/python -m nfs $(ARGS)

test-chaos: $(VENVS)/current/.ready
	PYTHONPATH="tests:examples:$$PYTHONPATH" $(<D)/bin/python -m chaos $(ARGS)

test-twins: $(VENVS)/$(STACK)/.ready
	PYTHONPATH="tests:examples:$$PYTHONPATH" $(<D)/bin/python -m twins $(ARGS)

test-versions: $(UV)
	PYTHONPATH="tests:$$PYTHONPATH" $(PYTHON) -m versions --uv $(UV) --folder $(VENVS)/versions --jobs $(JOBS) $(ARGS)

lint: $(VENVS)/current/.ready
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy
	$(<D)/bin/lint-imports --no-cache

benchmark: $(VENVS)/gpu/.ready
	$(<D)/bin/python benchmarks/cold_start.py $(ARGS)
	$(<D)/bin/torchrun --standalone --nproc-per-node 2 benchmarks/launch_overhead.py

$(VENVS)/servers:
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server redis-server || \
		echo "The tests on S3 and Redis are skipped, unless minio and redis-server are on the PATH."

$(UV):
	$(PYTHON) -m venv $(VENVS)/uv
	$(VENVS)/uv/bin/python -m pip install --quiet uv

.PRECIOUS: $(VENVS)/%/.ready
$(VENVS)/%/.ready: requirements/%.txt requirements/tools.txt pyproject.toml setup.py | $(UV)
	@$(PYTHON) -c 'import sys; v = sys.version_info[1]; \
		first, last = {"current": (11, 15), "kernels": (11, 14), "previous": (10, 14), "gpu": (10, 14)}.get("$*", (10, 12)); first <= v <= last or sys.exit( \
		f"The $* stack needs Python 3.{first} to 3.{last}, not 3.{v}. Try: make $(MAKECMDGOALS) PYTHON=python3.12")'
	$(UV) venv --quiet --clear --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(@D)
	$(UV) pip install --quiet --python $(@D) -r requirements/$*.txt -r requirements/tools.txt
	flock $(VENVS) $(UV) pip install --quiet --python $(@D) --editable .
	touch $@
