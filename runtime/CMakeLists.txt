freshet_library(freshet_runtime)
target_link_libraries(freshet_runtime PUBLIC freshet_core
  PRIVATE TBB::tbb ZLIB::ZLIB JPEG::JPEG PNG::PNG fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  INTERFACE $<LINK_ONLY:freshet_ops>)  # for passes.h
if(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  set_source_files_properties(cpu/thread_pool.cc PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=thread COMPILE_DEFINITIONS FRESHET_TSAN SKIP_PRECOMPILE_HEADERS ON)
endif()
