#!/usr/bin/env bash
# Packs a build's GPU tests, trainers and benchmarks, with all that they need but NVIDIA's libraries.
# Usage: pack.sh BUILD_FOLDER
set -euo pipefail
source=$(cd "$(dirname "$0")" && pwd)
build=$(cd "$1" && pwd)
name=freshet-gpu-bundle
bundle=$build/$name
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib,data/text}

for program in gpu_tests freshet_bench train_inception train_rnn; do
  strip -o "$bundle/bin/$program" "$build/bin/$program"
done
# The C and C++ runtimes are the target's own: its driver and tools must load beside them.
ldd "$bundle"/bin/* | awk '$3 ~ /^\// { print $3 }' | sort -u |
  grep -vE '/lib(cu[a-zA-Z_]*|nccl|nv[a-zA-Z]*|c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so' |
  xargs -I{} cp -L {} "$bundle/lib/"
cp "$source/run.sh" "$source"/../../benchmarks/{torch_peer,transformer_peer,timing}.py "$bundle/"

# The first 2,048 records of an IDX file, given its header's size and a record's.
first_records() {
  local file=/usr/share/datasets/fashion-mnist/$1.gz
  gzip -dc "$file" >"$bundle/data/$1"
  truncate -s $(($2 + 2048 * $3)) "$bundle/data/$1"
  printf '\0\0\x08\0' | dd of="$bundle/data/$1" bs=1 seek=4 conv=notrunc status=none
}
for part in train t10k; do
  first_records "$part-images-idx3-ubyte" 16 784
  first_records "$part-labels-idx1-ubyte" 8 1
done
cp /usr/share/games/fortunes/science "$bundle/data/text/"

tar -C "$build" -czf "$bundle.tar.gz" "$name"
rm -rf "$bundle"
bytes=$(stat -c %s "$bundle.tar.gz")
echo "$bundle.tar.gz: $((bytes >> 20)) MiB. Unpack it on a machine with a GPU, and run $name/run.sh"
if ((bytes >= 64 << 20)); then
  echo "It should be under 64 MiB." >&2
  exit 1
fi
