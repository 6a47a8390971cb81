// Turns the status of a CUDA, cuBLAS or cuDNN call into an Error.
#include "runtime/cuda/status.h"

#include <cublas_v2.h>
#include <cudnn.h>

#include <array>

#include "core/message.h"

namespace freshet::internal::cuda {

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or else the program's own next check would see it too
  fail("{} failed with {}: {}", call, cudaGetErrorName(status), cudaGetErrorString(status));
}

void check_blas(int status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("{} failed with {}", call, cublasGetStatusName(static_cast<cublasStatus_t>(status)));
}

void check_dnn(int status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  fail("{} failed with {}{}{}", call, cudnnGetErrorString(static_cast<cudnnStatus_t>(status)),
       detail[0] != 0 ? ": " : "", std::string_view(detail.data()));
}

}  // namespace freshet::internal::cuda
