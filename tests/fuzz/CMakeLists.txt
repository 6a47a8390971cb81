# By itself, with clang, this builds the fuzzers from the parsers' sources alone; see run.sh.
# In Freshet's own build it only compiles the harnesses, which keeps them up to date.
set(harnesses safetensors npy idx csv device image)
list(TRANSFORM harnesses APPEND .cc OUTPUT_VARIABLE sources)

if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_library(fuzz_harnesses OBJECT harness.cc ${sources})
  freshet_compile_options(fuzz_harnesses)
  target_link_libraries(fuzz_harnesses PRIVATE freshet::freshet ZLIB::ZLIB)
  return()
endif()

cmake_minimum_required(VERSION 3.22)
project(freshet_fuzz LANGUAGES CXX)
foreach(package fmt ZLIB JPEG PNG nlohmann_json)
  find_package(${package} REQUIRED)
endforeach()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/cmake/utf8proc.cmake)
include_directories(${root} ${root}/core/include ${root}/runtime/include)
add_compile_options(-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS -fno-sanitize-recover=all
  -fsanitize=fuzzer-no-link,address,undefined)
add_link_options(-fsanitize=fuzzer,address,undefined)

file(GLOB sources CONFIGURE_DEPENDS ${root}/core/tensor/*.cc ${root}/core/ir/*.cc ${root}/core/build/*.cc
  ${root}/runtime/data/readers/*.cc ${root}/runtime/data/tables/*.cc)
set(others core/device/device_name runtime/io/checksums runtime/io/output_file runtime/io/safetensors)
list(TRANSFORM others REPLACE ".+" ${root}/\\0.cc)
add_library(parsers STATIC ${sources} ${others} harness.cc)
target_link_libraries(parsers PUBLIC fmt::fmt freshet::utf8proc ZLIB::ZLIB JPEG::JPEG PNG::PNG nlohmann_json::nlohmann_json)
# Clang warns about the inside of libstdc++ 12's stable_sort.
set_source_files_properties(${root}/runtime/io/safetensors.cc PROPERTIES
  COMPILE_OPTIONS -Wno-deprecated-declarations)

foreach(name ${harnesses})
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE parsers)
endforeach()
