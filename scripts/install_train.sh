#!/usr/bin/env bash
# Sets up .tools/train with this package, torch and TRL, apart from .venv so that nothing else depends on them.
set -euo pipefail
cd "$(dirname "$0")/.."

echo "Installing torch and TRL into .tools/train ..."
python3 -m venv .tools/train
.tools/train/bin/pip install --quiet --constraint examples/train/constraints.txt \
  --requirement examples/train/requirements.txt --editable .
