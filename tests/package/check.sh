#!/bin/sh
# Unpacks CPack's archive of a build folder elsewhere, builds a project against it, and runs that and
# the installed trainers. Usage: check.sh BUILD_FOLDER CXX_COMPILER
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$(dirname "$0")/consumer" "$work/"
cpack --config "$1/CPackConfig.cmake" -B "$work/packed"
mkdir "$work/prefix" "$work/elsewhere"
tar -xzf "$work"/packed/freshet-*.tar.gz -C "$work/prefix" --strip-components 1
if grep -rF -e "$1" -e "$(cd "$(dirname "$0")/../.." && pwd)" "$work"/prefix/lib*/cmake; then
  echo "the package refers to the folders that it was built from" >&2
  exit 1
fi

cmake -S "$work/consumer" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_CXX_COMPILER="$2"
cmake --build "$work/build"
cd "$work/elsewhere"
"$work/build/line"
if [ -x "$work/prefix/bin/freshet" ]; then
  "$work/prefix/bin/freshet" bench line.onnx --seconds 0 | grep median
  "$work/prefix/bin/freshet" bench line.freshet --seconds 0 | grep median
fi
seq 1000 >numbers.txt
"$work/prefix/bin/train_rnn" --data numbers.txt --steps 2 --batch-size 2 | grep 'bits per character'
"$work/prefix/bin/train_inception" --steps 2 --test-images 10 | grep 'test accuracy'
