#!/usr/bin/env bash
# Sets up .venv with Python 3.13, every extra and the development tools. Needs only python3.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted='>=3.13.14,<3.14' # nemo-gym's floor

if [ ! -x .tools/uv/bin/uv ]; then
  python3 -m venv .tools/uv
  .tools/uv/bin/pip install --quiet --constraint constraints.txt uv
fi
uv=.tools/uv/bin/uv

if [ ! -x .venv/bin/python ]; then
  if ! python=$($uv python find --system --no-project "$wanted" 2>/dev/null); then
    if conda=$(command -v micromamba || command -v mamba || command -v conda); then
      "$conda" create --quiet --yes --prefix "$PWD/.tools/python" --override-channels -c conda-forge "python$wanted"
      python=.tools/python/bin/python
    else
      python=$wanted # uv downloads one
    fi
  fi
  $uv venv --quiet --python "$python" .venv
fi

$uv pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt \
  --editable '.[agentenv,gym,ray]' --group dev
$uv pip install --quiet --python .venv --no-deps --target .tools/harbor --requirement tests/sources/harbor/requirements.txt
