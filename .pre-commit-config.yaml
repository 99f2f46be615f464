# The quick checks of `make test`, from the project's own environment. Turn them on with `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: import-order
        name: imports run one way
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
