#!/bin/sh
# Usage: run.sh BUILD SECONDS NAME...
# Runs those fuzzers one after another, and stops at a finding. BUILD keeps each one's corpus, log
# and findings; to repeat a finding, give its file to BUILD/fuzz_NAME.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
cd "$1"
seconds=$2
shift 2
mkdir -p corpus
(cd corpus && bash "$here/seeds.sh" && ../graph_seeds graph)

# Writing a safetensors file waits for the disk, so the scratch files go to memory if they can.
TMPDIR=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT

for name in "$@"; do
  dictionary=""
  [ ! -f "$here/$name.dict" ] || dictionary="-dict=$here/$name.dict"
  longest=4096
  case $name in graph | onnx) longest=16384 ;; esac
  "./fuzz_$name" "corpus/$name" ${dictionary:+"$dictionary"} -max_total_time="$seconds" -max_len=$longest \
    -len_control=20 -timeout=5 -malloc_limit_mb=32 -artifact_prefix="$name-" >"$name.log" 2>&1 || {
    tail -n 60 "$name.log"
    exit 1
  }
  echo "$name: $(grep DONE "$name.log")"
done
