# Tests against a real Paddler balancer. They need Rust (https://rustup.rs) to build it, unless
# PADDLER_BINARY names a `paddler` binary of any release from 3.0.0 on.

TEST_CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nimble-worker-tests
BALANCER_TARGET := $(TEST_CACHE)/balancer
BALANCER := $(or $(PADDLER_BINARY),$(BALANCER_TARGET)/debug/test-balancer)
FAST_BALANCER := $(or $(PADDLER_BINARY),$(BALANCER_TARGET)/release/test-balancer)
# Paddler's own client pins versions that clash with this project's, so it lives apart.
PADDLER_CLIENT_VERSION := 4.0.0
PADDLER_CLIENT := $(TEST_CACHE)/paddler-client-$(PADDLER_CLIENT_VERSION)

.PHONY: test-paddler bench-gateway bench-fleet chaos balancer balancer-release paddler-client

test-paddler: $(READY) paddler-client $(if $(PADDLER_BINARY),,balancer) ## Run the tests against a real balancer
	PADDLER_BINARY="$(BALANCER)" PADDLER_CLIENT_PYTHON="$(PADDLER_CLIENT)/bin/python" \
		$(BIN)/pytest -m paddler

bench-gateway: $(READY) $(if $(PADDLER_BINARY),,balancer) ## Measure what the gateway adds to a job
	$(BIN)/python -m benchmarks.gateway --paddler "$(BALANCER)"

bench-fleet: $(READY) $(if $(PADDLER_BINARY),,balancer-release) ## Measure 1 to 32 workers on one balancer
	$(BIN)/python -m benchmarks.fleet_scaling --paddler "$(FAST_BALANCER)" $(ARGS)

chaos: $(READY) $(if $(PADDLER_BINARY),,balancer-release) ## Send over 100,000 jobs through a fleet while breaking it
	$(BIN)/python -m benchmarks.chaos --paddler "$(FAST_BALANCER)" $(ARGS)

balancer balancer-release:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust, or set PADDLER_BINARY"; exit 1; }
	cargo build --quiet --manifest-path tests/paddler/balancer/Cargo.toml --target-dir "$(BALANCER_TARGET)" \
		$(if $(filter balancer-release,$@),--release)

paddler-client: $(READY)
	@"$(PADDLER_CLIENT)/bin/python" -c 'import paddler_client' 2>/dev/null || { \
		$(BIN)/python -m venv --clear "$(PADDLER_CLIENT)" && \
		"$(PADDLER_CLIENT)/bin/pip" install --quiet --disable-pip-version-check \
			paddler-client==$(PADDLER_CLIENT_VERSION); }
