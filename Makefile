PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTO := gpuslice_shared/v1/placer.proto
STUBS_OUT ?= shared
OLDEST_GRPC := 1.68.0
# The Python and the processor of the machine that `make wheels` is for.
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH ?= x86_64
# What `make soak` runs: seeds of the crash simulation, kills of real daemons, and seeds of each property test.
SEEDS ?= 10000
KILLS ?= 200
PROPERTY_SEEDS ?= 300

.PHONY: demo test soak lint stubs check-stubs bench constraints gpu-check wheels

demo: $(VENV)/.product
	$(BIN)/gpuslice demo

# The tests start thousands of processes, which may be forbidden to keep bytecode themselves.
# In each that imports NumPy, the threads of OpenBLAS would spin for a tenth of a second.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q admin agent client gateway placer shared sim
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(ARGS)

# The seeded tests of `make test`, with many more cases, and the agent's tests on every driver release.
# Some property tests loop over all seeds, hence their time-out.
# All four parts run, even if one fails.
soak:
	failed=0; \
	$(MAKE) test SEEDS=$(SEEDS) ARGS="tests/simulation $(ARGS)" || failed=1; \
	$(MAKE) test KILLS=$(KILLS) ARGS="tests/e2e/test_kills.py $(ARGS)" || failed=1; \
	$(MAKE) test SEEDS=$(PROPERTY_SEEDS) ARGS="tests/properties --timeout=3600 $(ARGS)" || failed=1; \
	$(MAKE) test ALL_DRIVERS=1 ARGS="tests/integration/agent $(ARGS)" || failed=1; \
	exit $$failed

lint: $(VENV)/.dev check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The generator writes checks that refuse any runtime older than itself, though the stubs use nothing newer than the
# light client's floors. So protobuf's check is taken out, and gRPC's is lowered. .ci/light-client tests the result.
stubs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -Ishared shared/$(PROTO) \
		$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(STUBS_OUT))
	sed -i -e '/import runtime_version/d' -e '/^_runtime_version.Validate/,/^)/d' $(STUBS_OUT)/$(PROTO:.proto=_pb2.py)
	sed -i "s/^\(GRPC_GENERATED_VERSION =\).*/\1 '$(OLDEST_GRPC)'/" $(STUBS_OUT)/$(PROTO:.proto=_pb2_grpc.py)

check-stubs: $(VENV)/.dev
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS_OUT="$$fresh" && \
		for file in "$$fresh"/$(dir $(PROTO))*; do cmp "$$file" shared/$(dir $(PROTO))$$(basename "$$file") || \
		{ echo "The gRPC stubs are out of date: run make stubs."; exit 1; }; done

# An installed gpuslice has its bytecode, so the benchmarks must not time the compiler.
bench: $(VENV)/.dev
	$(BIN)/python -m compileall -q admin agent client gateway placer shared sim
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, so that it works with no network. It uses the tests' environment, or else the wheels.
gpu-check:
	PYTHON="$(PYTHON)" VENV="$(VENV)" .ci/gpu-check "$(OUT)"

wheels: | $(BIN)/python
	rm -rf .wheels
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' | \
		$(BIN)/pip download -q -d .wheels -c constraints.txt -r /dev/stdin hypothesis psutil pytest pytest-asyncio pytest-timeout \
		--only-binary=:all: --python-version $(WHEELS_PYTHON) \
		$(foreach tag,manylinux2014 $(addprefix manylinux_2_,17 24 26 27 28),--platform $(tag)_$(WHEELS_ARCH))

constraints: $(VENV)/.dev
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.product
