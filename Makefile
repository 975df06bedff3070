# Every target first creates .venv from the pinned versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Marks a new .venv until its first install succeeds, so that no later call builds on a failure.
UNFINISHED := .venv/unfinished
DISCARD := if [ -e $(UNFINISHED) ]; then rm -rf .venv; fi
TOO_OLD := hybriduq needs Python 3.11 or later: make PYTHON=python3.11

.NOTPARALLEL:
.PHONY: figures test lab data studies student book bench

figures: .venv/.notebooks
	$(BIN)/python run_all.py

test: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@# Each notebook's process would compile these again where PYTHONDONTWRITEBYTECODE is set.
	$(BIN)/python -m compileall -q lib notebooks
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lab: .venv/.notebooks
	$(BIN)/jupyter lab notebooks/0_start_here.ipynb --ServerApp.root_dir=.

data: .venv/.notebooks
	$(BIN)/python -m hybriduq.compendium.datasets

studies: .venv/.notebooks
	$(BIN)/python run_all.py --studies

student: .venv/.notebooks
	$(BIN)/python -m hybriduq.compendium.student

book: .venv/.book
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs --doctree-dir build/doctrees . build/book
	@echo "Open build/book/index.html"

bench: .venv/.bench
	$(BIN)/python -m benchmarks.run

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt
	@$(DISCARD)
	@if [ ! -e $(BIN)/python ]; then \
		$(PYTHON) -c 'import sys; sys.exit("$(TOO_OLD)" if sys.version_info < (3, 11) else 0)' \
		&& mkdir -p .venv && touch $(UNFINISHED) && $(PYTHON) -m venv .venv \
		|| { $(DISCARD); exit 1; }; \
	fi
	@echo "Installing hybriduq[$*] into .venv"
	@$(INSTALL) ".[notebooks,$*]" || { $(DISCARD); exit 1; }
	@rm -f $(UNFINISHED) && touch $@
