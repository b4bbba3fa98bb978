# make all [STUDY=name] [DB=file] [ARGS="flags for bbp eval"]

PYTHON ?= python3
VENV ?= .venv
STUDY ?= demo
BIN := $(VENV)/bin
CONDA ?= micromamba

# A real study gets its own database. The report and the figures are named after the database.
STUDY_NAME := $(patsubst %.toml,%,$(notdir $(STUDY)))
DB ?= $(or $(BBP_DB),$(if $(filter demo,$(STUDY)),bbp,$(STUDY_NAME)).db)
NAME := $(if $(filter bbp.db,$(DB)),,$(subst /,-,$(patsubst %.db,%,$(DB))))
REPORT := report$(if $(NAME),-$(NAME)).html
FIGURES := figures$(if $(NAME),/$(NAME))

.PHONY: all install test test-cpu test-pretend-gpu test-gpu test-benchmarks test-lowest test-models test-wheel lint bench docs
.DELETE_ON_ERROR:

all: $(VENV)/installed
	@$(BIN)/bbp eval --study "$(STUDY)" --db "$(DB)" $(ARGS)
ifeq ($(filter --dry-run,$(ARGS)),)
ifeq ($(STUDY),demo)
	@$(BIN)/bbp import --example --db "$(DB)" >/dev/null
endif
	@$(BIN)/bbp stats --db "$(DB)"
	@$(MAKE) --no-print-directory $(REPORT)
	@echo "Open $(REPORT). The figures are in $(FIGURES), and the numbers in $(DB)."
endif

# Shows a command's output only if it fails. The report already says what its figures leave out.
quietly = { said=$$($(1) 2>&1) || { echo "$$said" >&2; false; }; }

# A finished study does not touch its database, so nothing is drawn again.
$(REPORT): $(DB) $(shell find bbp -name '*.py' -o -name '*.css' -o -name '*.jinja')
	@$(call quietly,$(BIN)/bbp figure all --typical --db "$(DB)" --out "$(FIGURES)") & \
	$(call quietly,$(BIN)/bbp report --db "$(DB)" --out "$@"); status=$$?; wait $$! && exit $$status

ifeq ($(wildcard $(FIGURES)/profiles.png),)
.PHONY: $(REPORT)
endif

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	@echo "Installing bbp into $(VENV)." >&2
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

# What only the tests and the linters need.
DEV := $(VENV)/dev-installed
$(DEV): $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Triton lies apart, because torch and transformers behave differently once they can import it.
.venv-triton/installed: tests/triton.txt | $(DEV)
	rm -rf $(@D) && mkdir $(@D)
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@

GPU_TESTS := $(wildcard tests/*/test_*cuda.py) tests/engine/test_metrics.py tests/engine/test_triton.py

test: test-cpu test-pretend-gpu

test-cpu: $(DEV)
	$(BIN)/pytest -n 2 -m 'not download and not cuda and not triton and not benchmark'

# The pretend GPU cannot be undone, and Triton chooses its interpreter on import, so each has its own process.
test-pretend-gpu: $(DEV) .venv-triton/installed
	$(BIN)/pytest -n 2 -p pretend_gpu -m 'cuda and not triton' $(GPU_TESTS)
	PYTHONPATH="$(CURDIR):$(CURDIR)/.venv-triton" TRITON_INTERPRET=1 $(BIN)/pytest -n 2 -p pretend_gpu -m triton $(GPU_TESTS)

# Installs and downloads nothing. The benchmark gets what the tests leave of seven minutes, even if one fails.
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:
	@export PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" HF_HUB_OFFLINE=1; \
	end=$$(($$(date +%s) + 420)); status=0; \
	timeout -k 5 60 $(GPU_PYTHON) -m bbp check --device cuda || status=1; \
	timeout -k 10 200 $(GPU_PYTHON) -m pytest -m 'cuda or triton' $(GPU_TESTS) || status=1; \
	left=$$((end - $$(date +%s))); \
	timeout -k 5 $$((left + 45)) $(GPU_PYTHON) benchmarks/gpu.py --seconds $$left $(ARGS) && exit $$status

# Shows that the benchmarks still work. At these sizes their times mean nothing.
test-benchmarks: $(DEV)
	$(BIN)/pytest -n 2 -m benchmark tests/test_benchmarks.py

# conda-forge has a small CPU build of the oldest torch. Without conda, pip brings one of several gigabytes.
.venv-lowest/installed: tests/lowest.txt setup.cfg
	rm -rf $(@D)
	if command -v $(CONDA) >/dev/null; then \
	    $(CONDA) create --quiet --yes --prefix "$(abspath $(@D))" --channel conda-forge python=3.11 pip \
	        "$$(sed -n 's/^torch==\(.*\)/pytorch=\1=cpu*/p' $<)" "$$(grep ^numpy $<)"; \
	else $(PYTHON) -m venv $(@D); fi
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable . accelerate peft pytest pytest-xdist statsmodels tensorboard
	touch $@

# Those that lean most on torch, transformers and the hub's client. A few others need newer libraries to set up.
LOWEST_TESTS ?= $(foreach name,writing architectures check checkpoint_formats devices engine eval hub metrics profile prune_export prune_pattern prune_side_files torch_files,$(wildcard tests/*/test_$(name).py))
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/python -m pytest -n 2 -m 'not download and not cuda and not triton' $(LOWEST_TESTS)

test-models: $(DEV)
	$(BIN)/pytest -m download

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-wheel: $(DEV)
	bash tests/installed.sh $(abspath $(BIN))/python

docs: $(DEV)
	$(BIN)/python docs/generate.py

# TransformerLens pins an older transformers, so each peer has an environment of its own.
.venv-%/installed: benchmarks/%.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

bench: $(VENV)/installed .venv-nnsight/installed .venv-transformer-lens/installed
	$(BIN)/python benchmarks/peers.py $(ARGS)
