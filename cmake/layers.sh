#!/bin/sh
# Checks, from the root of the sources, that each folder includes only those before it in this list,
# and that public headers include only each other and the standard library.
set -eu
folders="core ops autodiff runtime distribute examples tests"

wrong=$(
  later=" $folders "
  for folder in $folders; do
    later=${later#" $folder"}
    for other in $later; do
      grep -rnE "^ *# *include *[\"<]([./]*/)?$other/" "$folder" || true
      for header in $(find "$other" -path '*/include/freshet/*.h'); do
        grep -rnE "^ *# *include *[\"<]freshet/${header##*/}" "$folder" || true
      done
    done
  done
  grep -rnE '^ *# *include' ./*/include/freshet | grep -vE '<(freshet/[a-z_]+\.h|[a-z_]+)>' || true
)
[ -z "$wrong" ] || {
  printf 'These includes break the order "%s", or leak into a public header:\n%s\n' "$folders" "$wrong" >&2
  exit 1
}
