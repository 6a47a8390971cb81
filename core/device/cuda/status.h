// Calls of CUDA, cuBLAS and cuDNN, whose statuses become Errors.
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <mutex>

namespace freshet::internal::cuda {

/// `call` is the function's name.
void check(cudaError_t status, const char* call);
void check_blas(int status, const char* call);
void check_dnn(int status, const char* call);

/// The function of that name in the program, or else in the first of those libraries that loads.
/// Linking cuBLAS and NCCL would cost every program half a second and 200 MB, GPU or not.
void* find_function(std::initializer_list<const char*> libraries, const char* name);

/// For captures and NCCL's groups, and for the calls that wait for a whole GPU. One of those breaks
/// a capture, and between a group's launches on two GPUs would wait for ever. Only NCCL's own lock
/// is taken under it.
std::mutex& synchronizing_mutex();

/// Calls of CUDA and its libraries are undefined once their own exit handlers have run, so from
/// then on nothing is given back. Handlers run in reverse order, so `watch_for_exit` follows each
/// call that may start a library.
void watch_for_exit();
bool is_exiting();

}  // namespace freshet::internal::cuda

#define FRESHET_TEXT(words) #words
#define FRESHET_EXPANDED(macro) FRESHET_TEXT(macro)
#define FRESHET_LOADED(function, ...)                                                        \
  [] {                                                                                       \
    static void* const found =                                                               \
        ::freshet::internal::cuda::find_function({__VA_ARGS__}, FRESHET_EXPANDED(function)); \
    return reinterpret_cast<decltype(&(function))>(found);                                   \
  }()
#define FRESHET_IN_BLAS(function) \
  FRESHET_LOADED(function, "libcublas.so." FRESHET_EXPANDED(CUBLAS_VER_MAJOR))

#define FRESHET_CUDA(call, ...) ::freshet::internal::cuda::check(call(__VA_ARGS__), #call)
#define FRESHET_BLAS(call, ...) \
  ::freshet::internal::cuda::check_blas(FRESHET_IN_BLAS(call)(__VA_ARGS__), #call)
#define FRESHET_DNN(call, ...) ::freshet::internal::cuda::check_dnn(call(__VA_ARGS__), #call)
