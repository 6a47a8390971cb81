freshet_library(freshet_runtime)
target_link_libraries(freshet_runtime PUBLIC freshet_autodiff
  PRIVATE ZLIB::ZLIB JPEG::JPEG PNG::PNG fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
