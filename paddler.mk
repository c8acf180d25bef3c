# Tests against a real Paddler balancer. They need Rust (https://rustup.rs) to build it, unless
# PADDLER_BINARY names a `paddler` binary of any release from 3.0.0 on.

BALANCER_TARGET := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nimble-worker-tests/balancer

.PHONY: test-paddler balancer

test-paddler: $(READY) $(if $(PADDLER_BINARY),,balancer) ## Run the tests against a real balancer
	PADDLER_BINARY="$(or $(PADDLER_BINARY),$(BALANCER_TARGET)/debug/test-balancer)" \
		$(BIN)/pytest -m paddler tests/paddler

balancer:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust, or set PADDLER_BINARY"; exit 1; }
	cargo build --quiet --manifest-path tests/paddler/balancer/Cargo.toml --target-dir "$(BALANCER_TARGET)"
