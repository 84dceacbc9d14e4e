PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint docs oldest gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	@PATH="$(abspath $(BIN)):$$PATH" nslabels demo --store demo.db
	@echo "To run those, first: source $(BIN)/activate"

# Threads that spin while they wait would make two processes on two cores crawl.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal

# mypy can't follow the mapping of trainer/ and cli/ into the package, so it checks a tree of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/nslabels" && \
	ln -s "$(CURDIR)"/nslabels/* "$(CURDIR)/trainer" "$(CURDIR)/cli" "$$tree/nslabels" && \
	ln -s "$(CURDIR)/benchmarks" "$$tree" && cd "$$tree" && \
	"$(abspath $(BIN))/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" \
		-p nslabels -p benchmarks

docs: install
	$(BIN)/python docs/reference.py > docs/commands.md

# The tests, with each dependency at its lower bound.
oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > .venv-oldest/bounds.txt
	PIP_CONSTRAINT=.venv-oldest/bounds.txt $(MAKE) test VENV=.venv-oldest

# Checks the GPU path against the CPU's, then measures it: make gpu PHOTOS=a/folder/of/jpegs
# With CIFAR=a/folder (of train/ and test/) and EUROSAT=a/folder, it also measures `run` on those.
gpu: install
	$(BIN)/python -c "import torch; assert torch.accelerator.is_available(), 'no GPU found'"
	$(BIN)/pytest tests/test_gpu.py
	$(BIN)/python -m benchmarks.agreement "$(PHOTOS)"
	$(BIN)/python -m benchmarks.speed "$(PHOTOS)" infer train small others
ifdef CIFAR
	for labels in 400 25; do $(BIN)/python -m benchmarks.accuracy "$(CIFAR)/train" --test-data "$(CIFAR)/test" \
		--labels $$labels --pool 5000 --model nsnet64 || exit; done
endif
ifdef EUROSAT
	$(BIN)/python -m benchmarks.accuracy "$(EUROSAT)" --labels 4 --pool 3000
endif
