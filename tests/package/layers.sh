#!/bin/sh
# Checks that the sources keep the order of their folders, and that each way of breaking it is
# noticed. Usage: layers.sh SOURCE_FOLDER
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd "$1" && cp -r cmake core runtime ops autodiff distribute examples tests "$work")
cd "$work"
sh cmake/layers.sh
while read -r file header; do
  echo "#include $header" >"$file"
  sh cmake/layers.sh 2>&1 | grep -F "$file"
  rm "$file"
done <<END
core/bad.cc "runtime/plan/plan.h"
ops/cpu/bad.h <freshet/session.h>
ops/bad.cc "../autodiff/reverse.h"
examples/bad.cc "tests/support.h"
ops/include/freshet/bad.h "core/ir/ir.h"
core/include/freshet/bad.h <fmt/format.h>
END
