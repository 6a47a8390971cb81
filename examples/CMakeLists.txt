find_package(CLI11 REQUIRED)

file(GLOB shared_sources CONFIGURE_DEPENDS models/*.cc support/*.cc)
add_library(freshet_examples STATIC ${shared_sources})
freshet_compile_options(freshet_examples)
target_link_libraries(freshet_examples PUBLIC freshet::freshet fmt::fmt PRIVATE CLI11::CLI11)

foreach(name train_inception train_on_clips train_rnn)
  freshet_program(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE freshet_examples)
endforeach()
