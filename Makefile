# make all [STUDY=name] [DB=file] [ARGS="flags for bbp eval"]

PYTHON ?= python3
VENV ?= .venv
STUDY ?= demo
BIN := $(VENV)/bin

# A real study gets its own database. The report and the figures are named after the database.
STUDY_NAME := $(patsubst %.toml,%,$(notdir $(STUDY)))
DB ?= $(or $(BBP_DB),$(if $(filter demo,$(STUDY)),bbp,$(STUDY_NAME)).db)
NAME := $(if $(filter bbp.db,$(DB)),,$(subst /,-,$(patsubst %.db,%,$(DB))))
REPORT := report$(if $(NAME),-$(NAME)).html
FIGURES := figures$(if $(NAME),/$(NAME))

.PHONY: all install test test-models lint test-wheel bench docs
.DELETE_ON_ERROR:

all: $(VENV)/installed
	$(BIN)/bbp eval --study "$(STUDY)" --db "$(DB)" $(ARGS)
ifeq ($(filter --dry-run,$(ARGS)),)
ifeq ($(STUDY),demo)
	$(BIN)/bbp import --example --db "$(DB)"
endif
	$(BIN)/bbp stats --db "$(DB)"
	@$(MAKE) --no-print-directory $(REPORT)
	@echo "Open $(REPORT). The figures are in $(FIGURES), and the numbers in $(DB)."
endif

# A finished study does not touch its database, so nothing is drawn again.
$(REPORT): $(DB) $(shell find bbp -name '*.py' -o -name '*.css')
	$(BIN)/bbp figure all --db "$(DB)" --out "$(FIGURES)"
	$(BIN)/bbp report --db "$(DB)" --out "$@"

ifeq ($(wildcard $(FIGURES)/profiles.png),)
.PHONY: $(REPORT)
endif

install: $(VENV)/installed

$(VENV)/installed: setup.cfg constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: $(VENV)/installed
	$(BIN)/pytest -n 2 -m 'not download'

test-models: $(VENV)/installed
	$(BIN)/pytest -m download

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-wheel: $(VENV)/installed
	bash tests/installed.sh $(abspath $(BIN))/python

docs: $(VENV)/installed
	$(BIN)/python docs/generate.py

# TransformerLens pins an older transformers, so each peer has an environment of its own.
.venv-%/installed: benchmarks/%.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@

bench: $(VENV)/installed .venv-nnsight/installed .venv-transformer-lens/installed
	$(BIN)/python benchmarks/peers.py $(ARGS)
