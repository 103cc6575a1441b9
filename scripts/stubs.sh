#!/bin/sh
# Regenerates the gRPC stubs from proto/. With --check, only fails if they are out of date.
set -eu
cd "$(dirname "$0")/.."

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT

# The generator's version sets the oldest grpcio and protobuf that the SDK can run on.
# This one has no wheels past Python 3.13.
uv tool run --quiet --python '>=3.11,<3.14' \
    --from grpcio-tools==1.71.0 --with mypy-protobuf==3.6.0 \
    python -m grpc_tools.protoc -I proto \
    --python_out="$out" --mypy_out=quiet:"$out" \
    --grpc_python_out="$out" --mypy_grpc_out=quiet:"$out" \
    proto/lorafleet/v1/*.proto

if [ "${1:-}" != --check ]; then
    rm -f sdk/lorafleet/v1/*_pb2*
    cp "$out"/lorafleet/v1/* sdk/lorafleet/v1/
elif ! diff -ru -x __init__.py -x __pycache__ sdk/lorafleet/v1 "$out/lorafleet/v1"; then
    echo "The stubs do not match proto/. Run: make stubs" >&2
    exit 1
fi
