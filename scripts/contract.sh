#!/bin/sh
# Fails if proto/ breaks clients of the baseline, which is the last release's contract.
set -eu
cd "$(dirname "$0")/.."

compare() { buf breaking "$1" --against proto/baseline.binpb --exclude-imports; }

buf lint proto
compare proto

# The check must be able to fail: an empty baseline, or a loosened buf.yaml, would pass anything.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R proto/. "$copy"
sed 's/string id = 1;/string id = 999;/' proto/lorafleet/v1/fleet.proto >"$copy/lorafleet/v1/fleet.proto"
if ! compare "$copy" | grep -q 'field "1" with name "id"'; then
    echo "buf breaking misses a renumbered field. Check proto/buf.yaml and the baseline." >&2
    exit 1
fi
