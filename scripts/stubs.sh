#!/usr/bin/env bash
# Writes the gRPC stubs under ROOT/broker/wire. The proto is mapped to that path so that the stubs import each other.
set -euo pipefail
cd "$(dirname "$0")/.."
root=${1:-.}
.venv/bin/python -m grpc_tools.protoc --proto_path=broker/wire=proto/episode_broker/v1 \
  --python_out="$root" --pyi_out="$root" --grpc_python_out="$root" broker/wire/broker.proto
