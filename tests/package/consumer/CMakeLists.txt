# A project of a user's. It finds an installed Freshet, or with FRESHET_URL fetches and builds one.
cmake_minimum_required(VERSION 3.22)
project(consumer CXX)

if(FRESHET_URL)
  include(FetchContent)
  FetchContent_Declare(freshet GIT_REPOSITORY ${FRESHET_URL} GIT_TAG main)
  FetchContent_MakeAvailable(freshet)
else()
  find_package(freshet 0.1 REQUIRED)
endif()

add_executable(line line.cc)
target_link_libraries(line PRIVATE freshet::freshet freshet::models freshet::testing)
if(TARGET freshet::onnx)
  target_link_libraries(line PRIVATE freshet::onnx)
  target_compile_definitions(line PRIVATE WITH_ONNX)
endif()
