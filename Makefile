# Each target sets up a virtual environment of its own, and renews it when pyproject.toml changes.
# ARGS goes to the tool: make test ARGS=tests/memory, make bench ARGS="lenet --rounds 1".
PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py

test: .venv-test/installed
	.venv-test/bin/python -m pytest $(ARGS)

lint: .venv-lint/installed
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports --no-cache

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
