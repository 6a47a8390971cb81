#!/bin/sh
# Installs the Debian or Ubuntu packages that are missing from the named sets: build, data, test,
# compare, fuzz, lint.
set -eu

newest_tidy() {
  if apt-cache show clang-tidy-22 >/dev/null 2>&1; then echo clang-tidy-22; else echo clang-tidy-19; fi
}

packages=""
for set in "$@"; do
  case $set in
    build) packages="$packages g++ cmake ninja-build ccache libtbb-dev libdnnl-dev libhwy-dev libfmt-dev zlib1g-dev libcli11-dev nlohmann-json3-dev libjpeg-dev libpng-dev libutf8proc-dev libpcre2-dev libonnx-dev libprotobuf-dev" ;;
    data) packages="$packages dataset-fashion-mnist fortunes" ;;
    test) packages="$packages libgtest-dev libbenchmark-dev libopenmpi-dev openmpi-bin valgrind" ;;
    compare) packages="$packages python3-venv python3-dev" ;;
    fuzz) packages="$packages clang-19 libclang-rt-19-dev llvm-19" ;;
    lint) packages="$packages clang-format-19 $(newest_tidy) python3-venv" ;;
    *) echo "setup.sh: there is no set of packages called '$set'" >&2; exit 2 ;;
  esac
done

if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
  echo "There is no apt here. Install what your system has for these Debian packages:"
  echo " $packages"
  command -v cmake >/dev/null || exit 1
  echo "Going on, in case they are there already."
  exit 0
fi

missing=""
for package in $packages; do
  dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q ' ok installed$' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

as_root=""
if [ "$(id -u)" -ne 0 ]; then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo. As root, run: apt-get install$missing" >&2
    exit 1
  fi
  as_root=sudo
fi
echo "Installing with apt${as_root:+, through sudo}:$missing"
$as_root apt-get update -qq || echo "Could not refresh all the package lists; trying with those at hand." >&2
# shellcheck disable=SC2086 # one word for each package
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
