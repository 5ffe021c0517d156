# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-bench/bin

.PHONY: demo test lint format reference dist bench

demo: $(BIN)/.installed
	$(BIN)/diptych demo

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(BIN)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(BIN)/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

reference: $(BIN)/.installed
	$(BIN)/python -m diptych.cli.reference docs/options

dist: $(BIN)/.installed
	$(BIN)/python -m build

# DATA is a table of pictures and captions, such as Flickr8k's training set; without it, pairs are made up.
# RSICD, a folder, adds fine-tuning.
bench: $(PEERS)/.installed
	$(PEERS)/python benchmarks/bench.py $(if $(DATA),"$(DATA)") $(if $(RSICD),--rsicd "$(RSICD)") $(FLAGS)

$(BIN)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[all,dev]"
	touch $@

# open_clip needs torchvision, so the peers get an environment of their own, with Diptych on the same torch.
$(PEERS)/.installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	$(PEERS)/pip install --quiet -r benchmarks/requirements.txt -e ".[onnx]"
	touch $@
