#!/usr/bin/env bash
# Puts ruff and mypy in build/lint-venv, unless they are there.
set -euo pipefail

if [[ ! -x build/lint-venv/bin/mypy ]]; then
  scripts/install_packages.sh python3-venv
  echo "Installing with pip, into build/lint-venv: ruff mypy"
  python3 -m venv build/lint-venv
  build/lint-venv/bin/pip install --quiet ruff mypy
fi
