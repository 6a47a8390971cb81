#!/bin/sh
# Checks all the C++ with clang-format and clang-tidy, given a configured build folder.
# With --format instead, it reformats the code.
set -eu

sources() { find core runtime ops autodiff examples tests -name '*.cc' -o -name '*.h' | sort; }

if [ "$1" = --format ]; then
  sources | xargs clang-format-19 -i
  exit
fi
sources | xargs clang-format-19 --dry-run --Werror
sources | grep '\.cc$' | xargs -n 1 -P "$(nproc)" clang-tidy-19 -p "$1" --quiet
echo "clang-format and clang-tidy found nothing"
