freshet_library(freshet_runtime)
target_link_libraries(freshet_runtime PUBLIC freshet_core
  PRIVATE TBB::tbb ZLIB::ZLIB JPEG::JPEG PNG::PNG fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  INTERFACE $<LINK_ONLY:freshet_ops>)  # for passes.h
