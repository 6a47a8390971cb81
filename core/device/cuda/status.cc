// Calls of CUDA, cuBLAS and cuDNN.
#include "core/device/cuda/status.h"

#include <cublas_v2.h>
#include <cudnn.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "core/tensor/message.h"

namespace freshet::internal::cuda {
namespace {

std::atomic<bool> exiting = false;

}  // namespace

void watch_for_exit() {
  std::atexit([] { exiting = true; });
}

bool is_exiting() { return exiting; }

std::mutex& synchronizing_mutex() {
  static std::mutex mutex;
  return mutex;
}

void* find_function(std::initializer_list<const char*> libraries, const char* name) {
  if (void* linked = dlsym(RTLD_DEFAULT, name)) return linked;
  void* handle = nullptr;
  for (const char* library : libraries) {
    if (handle == nullptr) handle = dlopen(library, RTLD_NOW);
  }
  void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
  if (function == nullptr) fail("cannot load {}: {}", name, dlerror());
  return function;
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or else the program's own next check would see it too
  fail("{} failed with {}: {}", call, cudaGetErrorName(status), cudaGetErrorString(status));
}

void check_blas(int status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("{} failed with {}", call,
       FRESHET_IN_BLAS(cublasGetStatusName)(static_cast<cublasStatus_t>(status)));
}

void check_dnn(int status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  fail("{} failed with {}{}{}", call, cudnnGetErrorString(static_cast<cudnnStatus_t>(status)),
       detail[0] != 0 ? ": " : "", std::string_view(detail.data()));
}

}  // namespace freshet::internal::cuda
