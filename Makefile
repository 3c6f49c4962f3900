PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
FRONT_END := src/dyko/server/static/index.html
FRONT_END_SOURCES := $(shell find frontend -name node_modules -prune -o -type f -print)

.PHONY: demo test lint docs

demo: .venv/installed
	$(BIN)/dyko demo

# One thread per worker: PyTorch's threads would otherwise oversubscribe the cores.
test: .venv/installed-dev $(FRONT_END)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup -q

lint: .venv/installed-dev $(FRONT_END)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm --prefix frontend run lint

docs: .venv/installed-dev
	$(BIN)/zensical build --clean --strict

# pip builds the front end too, and needs no Node.js on PATH. These rules rebuild it after an edit.
$(FRONT_END): $(FRONT_END_SOURCES) frontend/node_modules/.package-lock.json
	npm --prefix frontend run build

frontend/node_modules/.package-lock.json: frontend/package-lock.json
	npm --prefix frontend ci --include=dev

# uv finds or downloads the interpreter where it is not on PATH.
.venv/created: .python-version
	@if $(PYTHON) -c '' 2>/dev/null; then $(PYTHON) -m venv --clear .venv; \
	elif command -v uv >/dev/null; then uv venv --clear --seed --python $(PYTHON_VERSION) .venv; \
	else echo "Install Python $(PYTHON_VERSION), or uv (pip install uv), and run make again." >&2; exit 1; fi
	@touch $@

.venv/installed: pyproject.toml constraints.txt $(FRONT_END_SOURCES) .venv/created
	$(BIN)/python -m pip install -c constraints.txt -e .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt .venv/created
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	@touch .venv/installed $@
