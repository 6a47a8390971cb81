freshet_library(freshet_ops)
target_link_libraries(freshet_ops PUBLIC freshet_runtime PRIVATE hwy::hwy freshet::dnnl ${CMAKE_DL_LIBS})
# Integer tensors wrap around, as NumPy's do.
target_compile_options(freshet_ops PRIVATE -fwrapv)
# Vectors of unknown length (SVE, RVV) cannot be members of a struct, so Arm uses NEON. The other
# targets left out here would add build time and no speed.
target_compile_definitions(freshet_ops PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
