# Each target installs its dependencies into .venv, on the Python version in .python-version.
BIN := .venv/bin
# uv finds or downloads that interpreter. Without a uv on the PATH, one is installed into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: demo test lint benchmarks

demo: .venv/has-core
	$(BIN)/python examples/rand_hie.py

test: .venv/has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist worksteal

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/has-benchmarks
	$(BIN)/python -m benchmarks

.uv/bin/uv:
	@python3 -m venv .uv && .uv/bin/python -m pip install --quiet --disable-pip-version-check uv \
		|| { echo "Install uv (https://docs.astral.sh/uv/), then run make again." >&2; exit 1; }

.venv/.python-version: .python-version | $(UV)
	@"$(UV)" venv --quiet --allow-existing .venv 2>/dev/null \
		|| { echo "Install Python $$(cat $<), then run make again." >&2; exit 1; }
	@cp $< $@

# .venv/has-EXTRA records that the package is installed with that extra, or with none for "core".
.venv/has-%: pyproject.toml constraints.txt .venv/.python-version | $(UV)
	"$(UV)" pip install --quiet --compile-bytecode --python .venv -c constraints.txt -e ".$(filter-out [core],[$*])"
	@touch $@
