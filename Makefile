PYTHON ?= python3
VENV ?= .venv
PACK ?= pack
BIN := $(VENV)/bin
GPU_ARGS = $(if $(REHEARSE),--rehearse) $(ARGS)

.PHONY: install demo test lint docs oldest gpu pack gpu-offline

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

# Checks the GPU path against the CPU's, then measures it, in 9 minutes. docs/hardware.md explains these three.
gpu: install
	$(BIN)/python -m benchmarks.gpu --photos "$(PHOTOS)" $(if $(CIFAR),--cifar "$(CIFAR)") $(GPU_ARGS)

pack: install
	$(BIN)/python -m benchmarks.gpu.pack "$(PHOTOS)" --out "$(PACK)" \
		$(if $(CIFAR),--cifar "$(CIFAR)") $(if $(HAVE),--have "$(HAVE)") $(ARGS)

# For a machine with no network, whose own Python has torch.
gpu-offline:
	$(PYTHON) -m benchmarks.gpu --pack "$(PACK)" $(GPU_ARGS)
