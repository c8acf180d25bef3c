PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# Apart from the environment, where ONNX Runtime would load the real library that comes with them.
CUDA_PACKAGES := $(VENV)/cuda-13.0
CUDA_HEADERS := $(CUDA_PACKAGES)/nvidia/cu13/include

.PHONY: demo test test-tutorial test-cuda gpu-memory lint format

demo: $(READY) ## Classify the sample tickets
	@for ticket in examples/tickets/*.txt; do \
		echo; cat "$$ticket"; \
		$(BIN)/nimble-worker classify - --questions triage < "$$ticket" || exit 1; \
	done

test: $(READY) ## Run the tests
	@# Each process loads the real models anew, so more would gain little.
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-tutorial: $(READY) ## Follow the tutorial's training, which downloads the default encoder
	$(BIN)/pytest -m real_encoder

test-cuda: $(CUDA_HEADERS) ## Run ONNX Runtime's CUDA provider on a card that computes nothing
	CUDA_HEADERS="$(CUDA_HEADERS)" $(BIN)/pytest -m dry_run tests/dry_run

gpu-memory: $(CUDA_HEADERS) ## Measure what Nimble allocates on that card
	CUDA_HEADERS="$(CUDA_HEADERS)" $(BIN)/pytest -m dry_run tests/dry_run --quiet -s -k two_lanes

lint: $(READY) ## Check format, style, types and import rules
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

$(CUDA_HEADERS): | $(READY)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target "$(CUDA_PACKAGES)" \
		'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'

-include paddler.mk
-include deploy.mk
-include benchmarks.mk
