PYTHON ?= python3
# "dev,coreml" adds coremltools, and with it the tests of packages and of `tdtools bench`.
EXTRAS ?= dev

BIN := .venv/bin
comma := ,
INSTALLED := .venv/.installed-$(subst $(comma),-,$(EXTRAS))

.PHONY: demo test check bench fuzz fixtures golden

# Exit status 1 means "differences" or "findings", which is what the demo is there to show.
demo: $(INSTALLED)
	$(BIN)/tdtools lint fixtures/mlp.hwx; test $$? -eq 1
	$(BIN)/tdtools split fixtures/mlp.hwx -o .venv/fixed.hwx
	$(BIN)/tdtools diff fixtures/mlp.hwx .venv/fixed.hwx; test $$? -eq 1
	$(BIN)/tdtools diff fixtures/d2044.hwx fixtures/d2048.hwx fixtures/d2052.hwx; test $$? -eq 1

test: $(INSTALLED)
	$(BIN)/pytest -n auto

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.flow
	$(BIN)/python -m benchmarks.page
	$(BIN)/python -m benchmarks.assembly
	$(BIN)/python -m benchmarks.run
	$(BIN)/pip install --quiet -e '.[coreml]'
	$(BIN)/python -m benchmarks.plan

FUZZ_SECONDS ?= 600
fuzz: $(INSTALLED)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m fuzz.run -max_total_time=$(FUZZ_SECONDS)

fixtures: $(INSTALLED)
	$(BIN)/python fixtures/build.py

golden: $(INSTALLED)
	TDTOOLS_UPDATE_GOLDEN=1 $(BIN)/pytest

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("tdtools needs Python 3.11 or newer; pass PYTHON=python3.x" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[$(EXTRAS)]'
	@touch $@
