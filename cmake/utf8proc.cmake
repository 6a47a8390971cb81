# Debian's utf8proc has no package file.
find_path(FRESHET_UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(FRESHET_UTF8PROC_LIBRARY utf8proc REQUIRED)
add_library(freshet::utf8proc UNKNOWN IMPORTED)
set_target_properties(freshet::utf8proc PROPERTIES
  IMPORTED_LOCATION ${FRESHET_UTF8PROC_LIBRARY}
  INTERFACE_INCLUDE_DIRECTORIES ${FRESHET_UTF8PROC_INCLUDE_DIR})
