repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and the import contracts
        language: python
        additional_dependencies: [tox]
        entry: tox -e lint
        types_or: [python, toml]
        pass_filenames: false
