# The runtime's and the reliability tests, with a sanitizer on the code that manages threads and
# memory, or that parses files. Those objects come first on the link line, and so take the place of
# the libraries' own. Instrumenting everything, as the presets do, takes four times as long.
set(root ${PROJECT_SOURCE_DIR})
file(GLOB threads CONFIGURE_DEPENDS ${root}/core/device/*.cc ${root}/core/device/cpu/*.cc ${root}/core/tensor/tensor.cc
  ${root}/runtime/exec/*.cc ${root}/runtime/session/*.cc ${root}/runtime/data/*.cc)
file(GLOB readers CONFIGURE_DEPENDS ${root}/runtime/data/*/*.cc ${root}/runtime/io/safetensors.cc)
set_source_files_properties(${root}/core/device/cpu/thread_pool.cc PROPERTIES
  COMPILE_OPTIONS -fno-sanitize=thread SKIP_PRECOMPILE_HEADERS ON)

function(freshet_sanitized name checks)
  add_executable(${name} EXCLUDE_FROM_ALL ../reliability/sanitizers_test.cc ${ARGN})
  freshet_compile_options(${name})
  freshet_precompile(${name})
  set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(${name} PRIVATE -g1 -fsanitize=${checks} -fno-sanitize-recover=all -Wno-error)
  target_compile_definitions(${name} PRIVATE FRESHET_BUILDING_LIBRARY $<$<STREQUAL:${name},tsan_tests>:FRESHET_TSAN>)
  target_link_options(${name} PRIVATE -fsanitize=${checks})
  target_link_libraries(${name} PRIVATE runtime_cases reliability_cases GTest::gtest_main
    TBB::tbb freshet::utf8proc JPEG::JPEG PNG::PNG nlohmann_json::nlohmann_json $<TARGET_NAME_IF_EXISTS:freshet::cuda>)
endfunction()
freshet_sanitized(asan_tests address,undefined,float-cast-overflow ${threads} ${readers})
freshet_sanitized(tsan_tests thread ${threads})
