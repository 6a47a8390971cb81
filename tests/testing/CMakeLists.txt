# freshet::testing, which is built and installed even where the tests are not.
freshet_library(freshet_testing)
target_link_libraries(freshet_testing PUBLIC freshet)
set_target_properties(freshet_testing PROPERTIES EXPORT_NAME testing)
add_library(freshet::testing ALIAS freshet_testing)
