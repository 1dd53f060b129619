#!/usr/bin/env bash
# Writes the gRPC stubs under ROOT/broker/wire. The proto is mapped to that path so that the stubs import each other.
set -euo pipefail
cd "$(dirname "$0")/.."
root=${1:-.}

# Stubs refuse a grpcio or protobuf older than their generator's, so this is the floor on grpcio in pyproject.toml.
generator=grpcio-tools==1.80.0

.venv/bin/uv run --quiet --isolated --no-project --python .venv/bin/python --with "$generator" \
  python -m grpc_tools.protoc --proto_path=broker/wire=proto/episode_broker/v1 \
  --python_out="$root" --pyi_out="$root" --grpc_python_out="$root" broker/wire/broker.proto
