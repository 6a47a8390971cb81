# Finds protobuf and ONNX's schema, which only freshet::onnx needs.
option(FRESHET_ONNX "Import and export ONNX models, if protobuf and ONNX's schema are there" ON)
if(FRESHET_ONNX)
  find_package(Protobuf QUIET)
  # ONNX's own package file names libraries that Debian ships apart from it.
  find_path(FRESHET_ONNX_INCLUDE_DIR onnx/onnx_pb.h)
  find_library(FRESHET_ONNX_LIBRARY onnx_proto)
endif()
if(FRESHET_ONNX AND Protobuf_FOUND AND FRESHET_ONNX_INCLUDE_DIR AND FRESHET_ONNX_LIBRARY)
  set(FRESHET_WITH_ONNX ON)
  add_library(freshet::onnx_schema UNKNOWN IMPORTED)
  set_target_properties(freshet::onnx_schema PROPERTIES
    IMPORTED_LOCATION ${FRESHET_ONNX_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${FRESHET_ONNX_INCLUDE_DIR}
    INTERFACE_COMPILE_DEFINITIONS "ONNX_ML;ONNX_NAMESPACE=onnx"
    INTERFACE_LINK_LIBRARIES protobuf::libprotobuf)
else()
  message(STATUS "ONNX is left out")
endif()
