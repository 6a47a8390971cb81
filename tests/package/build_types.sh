#!/bin/sh
# Configures a project that has Freshet as a subfolder, as FetchContent makes it, and checks that the
# library is optimized unless Debug is asked for. Usage: build_types.sh SOURCE_FOLDER CXX_COMPILER
set -eu

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
echo 'int main() {}' >"$work/mine.cc"
cat >"$work/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.22)
project(mine CXX)
add_subdirectory("$1" freshet)
add_executable(mine mine.cc)
target_link_libraries(mine PRIVATE freshet::freshet)
END

optimized() { grep '"command"' "$work/build/compile_commands.json" | grep -F -e "$1" | grep -c -e ' -O[23] ' || true; }
commands() { grep '"command"' "$work/build/compile_commands.json" | grep -cF -e "$1"; }
for type in "" None Debug; do
  cmake -S "$work" -B "$work/build" -DCMAKE_CXX_COMPILER="$2" -DCMAKE_BUILD_TYPE="$type" -DFRESHET_CUDA=OFF \
    -DCMAKE_EXPORT_COMPILE_COMMANDS=ON >/dev/null
  wanted=$(commands "-c $1/")
  [ "$type" != Debug ] || wanted=0
  echo "build type '$type': $(optimized "-c $1/") of Freshet's files are optimized, and $wanted should be"
  [ "$(optimized "-c $1/")" -eq "$wanted" ] && [ "$(optimized "-c $work/mine.cc")" -eq 0 ] || exit 1
done
