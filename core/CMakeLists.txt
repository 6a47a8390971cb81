freshet_library(freshet_core)
target_link_libraries(freshet_core PRIVATE fmt::fmt freshet::utf8proc)
