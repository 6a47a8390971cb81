# The networks, which users' programs may link too.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(freshet_models STATIC ${sources})
add_library(freshet::models ALIAS freshet_models)
freshet_compile_options(freshet_models)
freshet_precompile(freshet_models)
set_target_properties(freshet_models PROPERTIES EXPORT_NAME models POSITION_INDEPENDENT_CODE ON)
target_include_directories(freshet_models INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(freshet_models PUBLIC freshet PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
