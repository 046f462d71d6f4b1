PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DATA ?= ../shared/data

.PHONY: install demo test lint docs bench accuracy

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/mtlcc demo --out demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --strict --site-dir build/site
	rm -rf build/tutorial && mkdir -p build/tutorial && cp docs/tutorial.ipynb build/tutorial
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter-execute --inplace --timeout 600 build/tutorial/tutorial.ipynb

$(VENV)/.bench: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(if $(ORIGINALS),--originals "$(ORIGINALS)") $(if $(ONLY),--only "$(ONLY)")

accuracy: install
	$(BIN)/python -m benchmarks.accuracy.real_scenes $(DATA) build/bench/scenes
	$(BIN)/python -m benchmarks.accuracy.real_tables $(DATA)/tables build/bench/tables
	$(BIN)/mtlcc prepare table $(DATA)/tables/rondonia.csv --out build/bench/rondonia
	$(BIN)/python -m benchmarks.accuracy.fit_and_train build/bench/rondonia build/bench/fit
	$(BIN)/python -m benchmarks.accuracy.new_season $(DATA)/tables build/bench/season
	$(BIN)/python -m benchmarks.accuracy.ingredients $(DATA)/tables build/bench/tables
	$(BIN)/python -m benchmarks.accuracy.field_folds $(DATA) build/bench/folds
	$(BIN)/python -m benchmarks.accuracy.random_labels $(DATA) build/bench/random
