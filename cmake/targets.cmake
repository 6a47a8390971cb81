# How Freshet's own targets are compiled.

function(freshet_compile_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic $<$<BOOL:${FRESHET_WERROR}>:-Werror>)
endfunction()

# Most of the time that a file takes to compile would go to these headers.
function(freshet_precompile target)
  target_precompile_headers(${target} PRIVATE <algorithm> <any> <atomic> <chrono> <cmath> <deque>
    <functional> <map> <memory> <mutex> <optional> <set> <span> <string> <vector> ${ARGN})
endfunction()

# A library of all the sources in and under the current folder, with its public headers in include/.
function(freshet_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  if(NOT FRESHET_WITH_CUDA)
    list(FILTER sources EXCLUDE REGEX "/(device|ops|collectives)/cuda/([a-z]+/)?[^/]*$")
  endif()
  if(NOT name STREQUAL freshet_onnx)
    list(FILTER sources EXCLUDE REGEX "/runtime/io/onnx/")
  endif()
  add_library(${name} STATIC ${sources})
  if(FRESHET_WITH_CUDA)
    target_link_libraries(${name} PRIVATE freshet::cuda)
  endif()
  freshet_compile_options(${name})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/include)
    target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  endif()
  target_compile_definitions(${name} PRIVATE FRESHET_BUILDING_LIBRARY)
  target_compile_options(${name} PRIVATE -fno-semantic-interposition)
  freshet_precompile(${name})
endfunction()

function(freshet_program name)
  add_executable(${name} ${ARGN})
  freshet_compile_options(${name})
  target_link_libraries(${name} PRIVATE freshet::freshet)
endfunction()
