# freshet::onnx. Its public header is among the runtime's.
freshet_library(freshet_onnx)
target_link_libraries(freshet_onnx PUBLIC freshet PRIVATE freshet::onnx_schema)
set_target_properties(freshet_onnx PROPERTIES EXPORT_NAME onnx)
add_library(freshet::onnx ALIAS freshet_onnx)
# It only builds graphs, so optimizing it would gain nothing for the time that that takes.
target_compile_options(freshet_onnx PRIVATE $<$<CONFIG:Release>:-Og>)
