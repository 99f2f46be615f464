PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-slow gpu results examples

demo: .venv/installed
	$(BIN)/fgr-accel demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKE) docs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

docs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/mkdocs build

test-slow: .venv/installed
	$(BIN)/pytest -m slow

gpu: .venv/installed
	$(BIN)/pytest tests/test_gpu.py
	@if $(BIN)/python -c "import torch; exit(not torch.cuda.is_available())"; then \
		$(BIN)/pip install --quiet "torchjd[quadprog-projector]" && $(BIN)/python benchmarks/step_overhead.py --batch 256 --rounds 64; \
	else echo "The GPU benchmarks are skipped: there is no GPU."; fi

results: .venv/installed
	$(BIN)/python tools/fill_results.py

examples: .venv/installed
	$(BIN)/python tools/fill_examples.py

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
