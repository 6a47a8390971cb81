# Writes each ```cpp block of the pages in PAGES to OUTPUT as a test. A line of the form
#   float name = ...;  // = 1.5
# also checks that value.
cmake_minimum_required(VERSION 3.22)
set(code [[
#include <freshet/onnx.h>
#include <cmath>
#include <filesystem>
#include "examples/models/transformers.h"
#include "tests/support.h"
// What a snippet writes goes to a folder of its own.
struct Snippets : testing::Test {
  Snippets() { std::filesystem::current_path(folder.path()); }
  TemporaryFolder folder;
};
]])
foreach(page IN LISTS PAGES)
  file(READ ${page} rest)
  get_filename_component(name ${page} NAME_WE)
  string(MAKE_C_IDENTIFIER ${name} name)
  set(count 0)
  set(line 1)
  while(TRUE)
    string(FIND "${rest}" "```cpp\n" start)
    if(start EQUAL -1)
      break()
    endif()
    math(EXPR start "${start} + 7")
    string(SUBSTRING "${rest}" 0 ${start} skipped)
    string(REGEX REPLACE "[^\n]" "" skipped "${skipped}")
    string(LENGTH "${skipped}" skipped)
    math(EXPR line "${line} + ${skipped}")
    math(EXPR count "${count} + 1")
    string(SUBSTRING "${rest}" ${start} -1 rest)
    string(FIND "${rest}" "```" length)
    string(SUBSTRING "${rest}" 0 ${length} snippet)
    string(REGEX REPLACE "float ([a-z_]+) = ([^\n]*); +// = (-?[0-9.]+)"
           "float \\1 = \\2; EXPECT_NEAR(\\1, \\3, 1e-4); //" snippet "${snippet}")
    string(APPEND code "TEST_F(Snippets, ${name}${count}) {\n#line ${line} \"${page}\"\n${snippet}}\n")
  endwhile()
endforeach()
if(NOT code MATCHES "TEST")
  message(FATAL_ERROR "No snippet was found in ${PAGES}")
endif()
file(WRITE ${OUTPUT} "${code}")
