# Comparisons with other engines. Each peer has an environment of its own, outside the project's.
PEERS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/nimble-worker-peers
TORCH := $(PEERS)/transformers/bin
FLIDE := $(PEERS)/flide/bin
# conda-forge's build has no AVX2 kernels. For a fair figure, set LLAMA to one built for this CPU.
LLAMA ?= $(PEERS)/llama.cpp/bin/llama-server
LLAMA_BUILD := $(if $(filter file,$(origin LLAMA)),conda-forge's,built for this CPU)

.PHONY: reference compare compare-encoders bench-catalogue bench-cpu bench-encoders bench-gpu bench-learning bench-overload bench-vision plot

reference: $(TORCH)/.ready ## Record transformers' logits for the tests
	$(TORCH)/python -m scripts.reference fixtures
	$(TORCH)/python -m scripts.chat_reference
	$(TORCH)/python -m scripts.encoder_reference fixtures
	$(TORCH)/python -m scripts.lfm2_reference
	$(TORCH)/python -m scripts.reference_pictures
	$(TORCH)/python -m scripts.vit_reference

compare: $(TORCH)/.ready ## Compare a model with transformers and peft
	$(TORCH)/python -m scripts.reference compare $(ARGS)

compare-encoders: $(TORCH)/.ready ## Compare encoders with transformers, on their real weights
	$(TORCH)/python -m scripts.encoder_reference compare $(ARGS)

bench-catalogue: $(READY) ## Measure twenty tasks' memory, and a fast task beside a slow one
	@$(BIN)/python -m benchmarks.catalogue memory $(ARGS)
	@$(BIN)/python -m benchmarks.catalogue neighbours $(ARGS)

bench-cpu: $(READY) $(TORCH)/.ready $(LLAMA)
	@$(BIN)/python -m benchmarks.cpu --python $(TORCH)/python --llama-server "$(LLAMA_BUILD)=$(LLAMA)" $(ARGS)

bench-encoders: $(READY) $(TORCH)/.ready
	@$(BIN)/python -m benchmarks.encoders --python $(TORCH)/python $(ARGS)

bench-gpu: $(READY) $(TORCH)/.ready $(FLIDE)/.ready
	$(BIN)/pip install --quiet --editable '.[cuda]'
	@$(BIN)/python -m benchmarks.gpu --python $(TORCH)/python --flide-python $(FLIDE)/python $(ARGS)

bench-learning: $(READY) ## Measure what `train` learns from the public data sets in DATA
	@$(BIN)/python -m benchmarks.learning $(DATA) $(ARGS)

bench-overload: $(READY) ## Measure `serve` at ten times its capacity
	@$(BIN)/python -m benchmarks.overload $(ARGS)

bench-vision: $(READY) $(TORCH)/.ready
	@$(BIN)/python -m benchmarks.vision --python $(TORCH)/python $(ARGS)

plot: $(TORCH)/.ready ## Draw what bench-cpu printed, from standard input
	@$(TORCH)/python -m benchmarks.plot docs/images/cpu.png

$(TORCH)/.ready: benchmarks.mk
	$(PYTHON) -m venv $(PEERS)/transformers
	$(TORCH)/pip install --quiet torch torchvision transformers sentence-transformers peft ctranslate2 gguf matplotlib --editable '.[cuda,vision]'
	@touch $@

$(FLIDE)/.ready:
	$(PYTHON) -m venv $(PEERS)/flide
	@# Later releases of torch bring a Triton that its kernels do not load under.
	$(FLIDE)/pip install --quiet flide==0.1.4 'torch<2.15' torchvision
	@touch $@

$(LLAMA):
	micromamba create --quiet --yes --prefix $(PEERS)/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'
