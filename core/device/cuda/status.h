// Calls of CUDA, cuBLAS and cuDNN, whose statuses become Errors.
#pragma once

#include <cuda_runtime_api.h>

namespace freshet::internal::cuda {

/// `call` is the function's name.
void check(cudaError_t status, const char* call);
void check_blas(int status, const char* call);
void check_dnn(int status, const char* call);

/// The function of that name in the program, or else in that library, which is then loaded.
/// Linking cuBLAS and NCCL would cost every program half a second and 200 MB, GPU or not.
void* find_function(const char* library, const char* name);

/// Calls of CUDA and its libraries are undefined once their own exit handlers have run, so from
/// then on nothing is given back. Handlers run in reverse order, so `watch_for_exit` follows each
/// call that may start a library.
void watch_for_exit();
bool is_exiting();

}  // namespace freshet::internal::cuda

#define FRESHET_TEXT(words) #words
#define FRESHET_EXPANDED(macro) FRESHET_TEXT(macro)
#define FRESHET_LOADED(library, function)                                              \
  [] {                                                                                 \
    static void* const found =                                                         \
        ::freshet::internal::cuda::find_function(library, FRESHET_EXPANDED(function)); \
    return reinterpret_cast<decltype(&(function))>(found);                             \
  }()
#define FRESHET_IN_BLAS(function) \
  FRESHET_LOADED("libcublas.so." FRESHET_EXPANDED(CUBLAS_VER_MAJOR), function)

#define FRESHET_CUDA(call, ...) ::freshet::internal::cuda::check(call(__VA_ARGS__), #call)
#define FRESHET_BLAS(call, ...) \
  ::freshet::internal::cuda::check_blas(FRESHET_IN_BLAS(call)(__VA_ARGS__), #call)
#define FRESHET_DNN(call, ...) ::freshet::internal::cuda::check_dnn(call(__VA_ARGS__), #call)
