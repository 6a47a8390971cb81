// Turns the status of a CUDA, cuBLAS or cuDNN call into an Error.
#pragma once

#include <cuda_runtime_api.h>

namespace freshet::internal::cuda {

/// `call` is the function's name.
void check(cudaError_t status, const char* call);
void check_blas(int status, const char* call);
void check_dnn(int status, const char* call);

}  // namespace freshet::internal::cuda

#define FRESHET_CUDA(call, ...) ::freshet::internal::cuda::check(call(__VA_ARGS__), #call)
#define FRESHET_BLAS(call, ...) ::freshet::internal::cuda::check_blas(call(__VA_ARGS__), #call)
#define FRESHET_DNN(call, ...) ::freshet::internal::cuda::check_dnn(call(__VA_ARGS__), #call)
