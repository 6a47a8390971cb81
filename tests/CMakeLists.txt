find_package(benchmark)
if(benchmark_FOUND)
  freshet_program(freshet_bench benchmarks/freshet_bench.cc)
  target_link_libraries(freshet_bench PRIVATE freshet_examples benchmark::benchmark)
endif()

find_package(GTest)
if(NOT GTest_FOUND)
  message(STATUS "GoogleTest was not found, so the tests are left out")
  return()
endif()
include(GoogleTest)

# Test code builds twice as fast at -O1, and its time goes to the library anyway.
add_compile_options($<$<CONFIG:Release>:-O1>)

add_library(freshet_test_support STATIC support.cc)
freshet_compile_options(freshet_test_support)
target_link_libraries(freshet_test_support PUBLIC freshet::freshet GTest::gtest_main PRIVATE ZLIB::ZLIB)

# One program for each folder, whose name is also its tests' CTest label.
foreach(folder core runtime ops autodiff examples scenarios)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  freshet_program(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE freshet_test_support freshet_examples)
  gtest_discover_tests(${folder}_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES LABELS ${folder} TIMEOUT 900)
endforeach()

# The manual's snippets are compiled and run too.
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set(extract ${PROJECT_SOURCE_DIR}/cmake/extract_snippets.cmake)
add_custom_command(OUTPUT snippets.cc
  COMMAND ${CMAKE_COMMAND} "-DPAGES=${pages}" -DOUTPUT=snippets.cc -P ${extract}
  DEPENDS ${pages} ${extract} VERBATIM)
freshet_program(docs_tests ${CMAKE_CURRENT_BINARY_DIR}/snippets.cc)
target_link_libraries(docs_tests PRIVATE freshet_test_support)
target_compile_options(docs_tests PRIVATE -Wno-unused-variable)
gtest_discover_tests(docs_tests DISCOVERY_MODE PRE_TEST PROPERTIES LABELS docs)

target_compile_definitions(ops_tests PRIVATE FRESHET_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(ops_tests PRIVATE hwy::hwy)
target_compile_definitions(examples_tests PRIVATE FRESHET_PROGRAMS="$<TARGET_FILE_DIR:train_rnn>")
add_dependencies(examples_tests train_inception train_on_clips train_rnn)
