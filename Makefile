# `make PYTHON=/path/to/python3.14` skips the interpreter search. `make PYTHON_VERSION=3.12` selects another version.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON :=
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := deploy/demo

# uv is faster than pip, but does not read pip's configuration, such as a private index. pip is the fallback.
install_editable = $(BIN)/python -m pip install -q uv \
	&& $(BIN)/python -m uv pip install --python $(BIN)/python --compile-bytecode -e $(1) \
	|| $(BIN)/python -m pip install -e $(1)

.PHONY: demo test test-slow lint FORCE

# Recreate the environment if its interpreter is missing or has another version, or if it has no pip.
# An environment that make did not install into is the user's, and is never deleted.
$(VENV)/pyvenv.cfg: FORCE
	@if ! { scripts/find-python.sh $(PYTHON_VERSION) $(BIN)/python && test -f $(BIN)/pip; } >/dev/null 2>&1; then \
		python=$$(scripts/find-python.sh $(PYTHON_VERSION) $(PYTHON)) || exit 1; \
		if test -f $@ && ! test -f $(VENV)/.base && ! test -f $(VENV)/.dev; then \
			echo "$(VENV) needs Python $(PYTHON_VERSION) and pip. Delete it, or pass VENV=DIRECTORY." >&2; exit 1; \
		fi; \
		python=$$("$$python" -c 'import os, sys; print(os.path.realpath(sys.executable))'); \
		echo "Creating $(VENV) with $$python"; \
		"$$python" -m venv $(if $(wildcard $@),--clear) $(VENV); \
	fi

$(VENV)/.base: pyproject.toml $(VENV)/pyvenv.cfg
	$(call install_editable,.)
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/pyvenv.cfg
	$(call install_editable,".[dev]")
	touch $@ $(VENV)/.base

$(DEMO)/best.pt: | $(VENV)/.base
	$(BIN)/python -m repvit_deploy.demo $(DEMO)

demo: $(VENV)/.base $(DEMO)/best.pt
	$(BIN)/repvit-deploy fuse $(DEMO)/best.pt --code $(DEMO)/detector.py -o $(DEMO)/run
	$(BIN)/repvit-deploy export
	$(BIN)/repvit-deploy export --prune --prune-seconds 60 --data $(DEMO)/data.yaml
	$(BIN)/repvit-deploy compare $(DEMO)/run --data $(DEMO)/data.yaml --threads 1 --plot $(DEMO)/compared.png
	$(BIN)/repvit-deploy predict $(DEMO)/run $(DEMO)/images/val/0.jpg --save $(DEMO)/drawn

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -m compileall -q repvit_deploy
	$(BIN)/pytest -q -n 2 --dist worksteal

# The installation tests need a package index, and either Python 3.10 and 3.12 or micromamba.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 -m slow
