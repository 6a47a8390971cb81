// What a kernel may ask of the GPU that it is being submitted to, under that GPU's lock.
#include "core/device/cuda/current.h"

#include <cublas_v2.h>
#include <cudnn.h>

#include "core/device/cuda/gpu.h"
#include "core/device/cuda/status.h"
#include "core/device/transfers.h"
#include "core/ir/ir.h"
#include "core/tensor/storage.h"

namespace freshet::internal::cuda {
namespace {

Gpu& gpu_of(const KernelContext& c) { return static_cast<Gpu&>(*c.call().device); }

}  // namespace

const DeviceOptions& current_options(const KernelContext& c) { return gpu_of(c).options_; }
const Node* current_node(const KernelContext& c) { return &gpu_of(c).submission_->node; }
std::map<std::string, std::any>& choices(const KernelContext& c) { return gpu_of(c).choices_; }

bool is_deterministic(const KernelContext& c) {
  return current_options(c).deterministic || current_node(c)->marks.repeats_bits;
}

bool allows_tf32(const KernelContext& c) {
  return current_options(c).tf32 || current_node(c)->marks.has_narrow_inputs;
}

Fault* fault_note(const KernelContext& c) {
  Gpu& gpu = gpu_of(c);
  const Tensor note = gpu.submission_->faults.note_for(gpu.current_stream(), [&] {
    Tensor zeros = gpu.allocate(u8, {sizeof(Fault)});
    FRESHET_CUDA(cudaMemsetAsync, raw<void>(zeros), 0, sizeof(Fault), gpu.current_stream());
    return zeros;
  });
  gpu.overwrite(note);
  return raw<Fault>(note);
}

cublasContext* blas_handle(const KernelContext& c) {
  Gpu& gpu = gpu_of(c);
  std::shared_ptr<cublasContext>& kept = gpu.tools_[gpu.streams_.current()].blas;
  if (kept != nullptr) return kept.get();
  cublasHandle_t handle = nullptr;
  FRESHET_BLAS(cublasCreate, &handle);
  watch_for_exit();
  const std::shared_ptr<cublasContext> made(handle, FRESHET_IN_BLAS(cublasDestroy));
  FRESHET_BLAS(cublasSetStream, handle, gpu.current_stream());
  // Partial sums that are kept in f16 can overflow.
  FRESHET_BLAS(cublasSetMathMode, handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
  return (kept = made).get();
}

cudnnContext* dnn_handle(const KernelContext& c) {
  Gpu& gpu = gpu_of(c);
  std::shared_ptr<cudnnContext>& kept = gpu.tools_[gpu.streams_.current()].dnn;
  if (kept != nullptr) return kept.get();
  static std::mutex creating;  // the process's first handle must be made alone
  const std::scoped_lock lock(creating);
  cudnnHandle_t handle = nullptr;
  FRESHET_DNN(cudnnCreate, &handle);
  watch_for_exit();
  const std::shared_ptr<cudnnContext> made(handle, &cudnnDestroy);
  FRESHET_DNN(cudnnSetStream, handle, gpu.current_stream());
  return (kept = made).get();
}

void* workspace(const KernelContext& c, std::size_t bytes) {
  Gpu& gpu = gpu_of(c);
  Gpu::Tools& tools = gpu.tools_[gpu.streams_.current()];
  if (tools.workspace_bytes >= bytes) return tools.workspace;
  if (tools.workspace != nullptr)
    FRESHET_CUDA(cudaFreeAsync, tools.workspace, gpu.current_stream());
  tools.workspace = nullptr;
  tools.workspace_bytes = 0;
  tools.workspace = gpu.take(bytes);
  tools.workspace_bytes = bytes;
  return tools.workspace;
}

}  // namespace freshet::internal::cuda
