freshet_library(freshet_core)
target_link_libraries(freshet_core PRIVATE TBB::tbb fmt::fmt freshet::utf8proc)
if(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  set_source_files_properties(device/cpu/thread_pool.cc PROPERTIES
    COMPILE_OPTIONS -fno-sanitize=thread COMPILE_DEFINITIONS FRESHET_TSAN SKIP_PRECOMPILE_HEADERS ON)
endif()
