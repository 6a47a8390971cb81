find_package(CLI11 REQUIRED)
find_path(FRESHET_PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(FRESHET_PCRE2_LIBRARY pcre2-8 REQUIRED)

file(GLOB shared_sources CONFIGURE_DEPENDS support/*.cc)
add_library(freshet_examples STATIC ${shared_sources})
freshet_compile_options(freshet_examples)
freshet_precompile(freshet_examples <fmt/format.h>)
target_link_libraries(freshet_examples PUBLIC freshet::models fmt::fmt PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json ${FRESHET_PCRE2_LIBRARY})
target_include_directories(freshet_examples SYSTEM PRIVATE ${FRESHET_PCRE2_INCLUDE_DIR})
# Optimizing the parsers of flags and JSON would take longer than the rest of this folder.
set_source_files_properties(support/flags.cc support/image_model.cc PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)

file(GLOB programs CONFIGURE_DEPENDS *.cc)
foreach(source ${programs})
  cmake_path(GET source STEM name)
  add_library(${name}_main OBJECT ${source})  # which the tests also link with their emulator
  freshet_compile_options(${name}_main)
  target_precompile_headers(${name}_main REUSE_FROM freshet_examples)
  target_link_libraries(${name}_main PUBLIC freshet_examples)
  freshet_program(${name})
  target_link_libraries(${name} PRIVATE ${name}_main)
endforeach()
