# By itself, with clang, this builds the fuzzers and an instrumented library; see run.sh.
# In Freshet's own build it only compiles the harnesses, which keeps them up to date.
set(harnesses safetensors npy idx csv device image graph)
list(TRANSFORM harnesses APPEND .cc OUTPUT_VARIABLE sources)

if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_library(fuzz_harnesses OBJECT harness.cc graph_seeds.cc running.cc ${sources})
  freshet_compile_options(fuzz_harnesses)
  target_link_libraries(fuzz_harnesses PRIVATE freshet::freshet ZLIB::ZLIB)
  if(FRESHET_WITH_ONNX)
    target_sources(fuzz_harnesses PRIVATE onnx.cc)
    target_link_libraries(fuzz_harnesses PRIVATE freshet::onnx_schema)
  endif()
  return()
endif()

cmake_minimum_required(VERSION 3.22)
project(freshet_fuzz LANGUAGES CXX)
find_package(ZLIB REQUIRED)

set(CMAKE_BUILD_TYPE Debug)
set(CMAKE_CXX_FLAGS_DEBUG "-O1 -gline-tables-only")
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(FRESHET_CUDA OFF CACHE BOOL "")
set(FRESHET_MPI OFF CACHE BOOL "")
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
# Vector loops are compiled for one instruction set. Clang warns about libstdc++ 12's stable_sort.
add_compile_options(-DHWY_COMPILE_ONLY_STATIC -D_GLIBCXX_ASSERTIONS -Wno-deprecated-declarations
  -fno-sanitize-recover=all -fsanitize=fuzzer-no-link,address,undefined)
add_link_options(-fsanitize=fuzzer-no-link,address,undefined)
add_subdirectory(${root} freshet EXCLUDE_FROM_ALL)

add_library(harness STATIC harness.cc)
target_include_directories(harness PUBLIC ${root})
target_link_libraries(harness PUBLIC freshet::freshet ZLIB::ZLIB)

foreach(name ${harnesses} onnx)
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE harness)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
target_sources(fuzz_graph PRIVATE running.cc)
target_sources(fuzz_onnx PRIVATE running.cc)
include(${root}/cmake/onnx.cmake)
target_link_libraries(fuzz_onnx PRIVATE freshet::onnx freshet::onnx_schema)

add_executable(graph_seeds graph_seeds.cc)
target_link_libraries(graph_seeds PRIVATE freshet::freshet)
