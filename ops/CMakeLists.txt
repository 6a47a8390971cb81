freshet_library(freshet_ops)
target_link_libraries(freshet_ops PUBLIC freshet_core PRIVATE hwy::hwy freshet::dnnl ${CMAKE_DL_LIBS})
# Integer tensors wrap around, as NumPy's do.
target_compile_options(freshet_ops PRIVATE -fwrapv)
# Vectors of unknown length (SVE, RVV) cannot be members of a struct, so Arm uses NEON. The other
# targets left out here would add build time and no speed.
target_compile_definitions(freshet_ops PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
# A fused multiply-add would give other NaNs than the two ops that it stands for.
set_source_files_properties(cpu/elementwise/fusion.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_FLAGS -ffp-contract=off)
if(CMAKE_CXX_FLAGS MATCHES "sanitize=address")
  # These checks would keep every vector out of its register. Accesses to tensors are still checked.
  set_source_files_properties(cpu/elementwise/fusion.cc cpu/products/attention.cc cpu/products/depthwise.cc cpu/products/epilogue.cc
    cpu/products/gemm.cc cpu/products/packing.cc cpu/products/thin.cc cpu/products/winograd_transforms.cc PROPERTIES
    SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
    "-fno-sanitize-address-use-after-scope;-fno-sanitize=null,alignment,pointer-overflow,object-size")
endif()
if(FRESHET_WITH_CUDA)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS cuda/*.cu)
  add_library(freshet_kernels OBJECT ${kernels})
  # clang-tidy reads these files as the emulator compiles them.
  set_target_properties(freshet_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(freshet_kernels PRIVATE ${PROJECT_SOURCE_DIR} include ${PROJECT_SOURCE_DIR}/core/include)
  target_compile_options(freshet_kernels PRIVATE --expt-relaxed-constexpr
    --diag-suppress=186  # the table compares every type with 0, unsigned ones too
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
    $<$<BOOL:${FRESHET_WERROR}>:--Werror=all-warnings>)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    target_compile_options(freshet_kernels PRIVATE --gpu-architecture=compute_75 --gpu-code=compute_75,sm_80,sm_90,sm_100)
  endif()
  target_sources(freshet_ops PRIVATE $<TARGET_OBJECTS:freshet_kernels>)
endif()
