freshet_library(freshet_runtime)
target_link_libraries(freshet_runtime PUBLIC freshet_core PRIVATE TBB::tbb ZLIB::ZLIB)
