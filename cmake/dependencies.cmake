# Finds the libraries that Freshet itself needs. cmake/setup.sh installs them on Debian and Ubuntu.
find_package(fmt REQUIRED)
find_package(TBB REQUIRED)
find_package(ZLIB REQUIRED)
find_package(hwy REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(nlohmann_json REQUIRED)

# oneDNN's own package file asks for OpenCL's headers, which nothing here uses.
find_path(FRESHET_DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(FRESHET_DNNL_LIBRARY dnnl REQUIRED)
add_library(freshet::dnnl UNKNOWN IMPORTED)
set_target_properties(freshet::dnnl PROPERTIES
  IMPORTED_LOCATION ${FRESHET_DNNL_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${FRESHET_DNNL_INCLUDE_DIR})

include(${CMAKE_CURRENT_LIST_DIR}/utf8proc.cmake)

option(FRESHET_MPI "Support several hosts, if MPI is there" ON)
if(FRESHET_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  set(FRESHET_WITH_MPI ${MPI_CXX_FOUND})
endif()
