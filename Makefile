# scripts/setup.sh puts missing tools in .tools/bin. Some systems keep redis-server in /usr/sbin.
export PATH := $(PATH):$(CURDIR)/.tools/bin:/usr/sbin
# Without cached bytecode, each of a fleet's processes compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-unit test-engine test-fleet test-image prepare environment programs kernels bytecode
.PHONY: quick conformance lint conventions stubs baseline

# Start a local fleet with the example adapters. ARGS go to `lorafleet serve`.
run:
	@scripts/setup.sh runtime redis
	@exec .venv/bin/python examples/demo.py $(ARGS)

# Each BLAS thread spins as numpy is imported. tests/startup/ makes the other imports cheaper.
PYTEST = OPENBLAS_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup" .venv/bin/pytest
# Three lanes keep two cores busy, since a fleet's tests often wait. See tests/lanes.py.
LANES = -n 3 --dist loadgroup --no-loadscope-reorder --durations 20

# With no cache, mypy takes a core for over a minute. So it fills one while the tests leave room.
test: prepare
	nice .venv/bin/mypy >/dev/null & $(PYTEST) $(LANES) && wait
	.venv/bin/mypy

# `make test` in three parts, for CI to run side by side. The first is all that the others leave.
ENGINE_TESTS = tests/deployments/engines
FLEET_TESTS = tests/chaos tests/docs tests/end_to_end tests/helm

test-unit: prepare
	$(PYTEST) $(LANES) $(addprefix --ignore=,$(ENGINE_TESTS) $(FLEET_TESTS))
	.venv/bin/mypy

test-engine: prepare
	$(PYTEST) $(LANES) $(ENGINE_TESTS)

test-fleet: prepare
	$(PYTEST) $(LANES) $(FLEET_TESTS)

# As root: run the CPU image's steps with no Docker, and then the chart's pods in the result, on a
# network of their own. ARGS go to tests/images/build.py.
test-image: export IMAGE_ROOT = $(CURDIR)/.tools/image
test-image:
	@scripts/setup.sh development redis kubernetes sandbox
	rm -rf "$$IMAGE_ROOT"
	.venv/bin/python -m tests.images.build "$$IMAGE_ROOT" $(ARGS)
	bwrap --dev-bind / / --unshare-net --unshare-pid --proc /proc --die-with-parent \
		.venv/bin/pytest tests/images/in_pods.py

prepare:
	@scripts/setup.sh uv
	@$(MAKE) --no-print-directory -j2 environment programs
	@$(MAKE) --no-print-directory -j2 kernels conventions bytecode

# The tests import a small part of the environment, which Python compiles as it goes.
environment:
	@LAZY_BYTECODE=1 scripts/setup.sh extras producers

programs:
	@scripts/setup.sh redis buf grpcurl strace weed llama.cpp kubernetes prometheus chromium

# Once, or the first replicas and the lanes would each compile them at the same time.
kernels:
	.venv/bin/python -c 'import lorafleet_deployments.engines.builtin.kernels.cpu.backend'

# Likewise for the libraries that every lane imports.
bytecode:
	.venv/bin/python -c 'import openai, ray.serve, tests.models'

quick:
	@scripts/setup.sh development redis
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	$(PYTEST) -m "not slow"

# Hold the engines to PEFT on this machine's devices: make conformance DEVICE=cuda DTYPE=bfloat16 TP=2
# PYTHON names an environment to use in place of .venv, such as one with vllm-gaudi.
conformance:
	@$(if $(PYTHON),,scripts/setup.sh extras)
	CONFORMANCE_DEVICE=$(DEVICE) CONFORMANCE_DTYPE=$(DTYPE) CONFORMANCE_TP=$(TP) \
		$(or $(PYTHON),.venv/bin/python) -m pytest --timeout 3600 tests/deployments/engines/conformance \
		$(if $(filter cuda,$(DEVICE)),$(addprefix tests/deployments/engines/builtin/kernels/cuda/,test_backend.py test_engine.py test_sampler.py))

lint: conventions
	.venv/bin/mypy

conventions:
	@scripts/setup.sh extras buf
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/lint-imports
	@if command -v buf >/dev/null; then set -x; scripts/contract.sh; fi
	scripts/stubs.sh --check

# Regenerate sdk/lorafleet/v1 from proto/.
stubs:
	@scripts/setup.sh uv
	scripts/stubs.sh

# At a release: make today's proto/ the contract that `make lint` lets no later change break.
baseline:
	@scripts/setup.sh buf
	buf build proto --exclude-source-info --output proto/baseline.binpb
