// A session's devices, and the services that kernels get from theirs.
#include "runtime/device.h"

#include "core/message.h"
#include "core/scopes.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/execution.h"
#include "runtime/gpus.h"

namespace freshet {
namespace internal {

#ifndef FRESHET_WITH_CUDA
GpuCount count_gpus() { return {0, "this Freshet was built without CUDA"}; }
std::shared_ptr<Device> make_gpu(int /*index*/, const SessionOptions& /*options*/) { return {}; }
#endif

const KernelFrame& frame_of(const KernelContext& context) { return context.frame_; }

void require_device(const std::string& name) {
  if (name.starts_with("cpu:")) return;
  const GpuCount found = count_gpus();
  require(found.count > 0, "there is no device {}: {}", name, found.why_none);
  require(device_index(name) < found.count, "there is no device {}: the last is gpu:{}", name,
          found.count - 1);
}

Devices::Devices(const SessionOptions& options) : options_(options) {
  if (options.device.empty()) options_.device = gpu_count() > 0 ? "gpu" : "cpu";
  options_.device = canonical_device(options_.device);
  get({});
}

Device& Devices::get(const std::string& name) {
  const std::string& full = name.empty() ? default_name() : name;
  const std::scoped_lock lock(mutex_);
  if (const auto known = devices_.find(full); known != devices_.end()) return *known->second;
  if (full.starts_with("cpu:")) return *(devices_[full] = make_cpu_device());
  require_device(full);
  return *(devices_[full] = make_gpu(device_index(full), options_));
}

}  // namespace internal

int gpu_count() { return internal::count_gpus().count; }

void KernelContext::check_exists(std::size_t i, bool is_output) const {
  const std::size_t count =
      is_output ? frame_.checked->types.size() : frame_.checked->inputs.size();
  internal::require(i < count, "its kernel asks for {} {}, but it has {}, numbered from 0",
                    is_output ? "output" : "input", i, count);
}

void KernelContext::check_dtype(const Tensor& tensor, std::size_t i, bool is_output, DType dtype,
                                std::size_t size) {
  const bool fits = dtype == DType::none
                        ? size == 1 || size % std::max<std::size_t>(size_of(tensor.dtype()), 1) == 0
                        : dtype == tensor.dtype() || (dtype == u8 && tensor.dtype() == boolean);
  if (fits) return;
  internal::fail(
      "its kernel takes {} {} as {}, but that is {}; choose the kernel by the signature's dtype, "
      "or refuse that dtype in the shape rule",
      is_output ? "output" : "input", i,
      dtype == DType::none ? internal::message("items of {} bytes", size) : to_string(dtype),
      tensor.dtype());
}

void* KernelContext::stream() const {
  internal::Accelerator* accelerator = frame_.device->accelerator();
  internal::require(accelerator != nullptr, "a CPU kernel has no stream");
  return accelerator->stream();
}

Tensor KernelContext::allocate(DType dtype, const Shape& shape) const {
  internal::require(shape.known(), "cannot allocate a tensor of shape {}", shape);
  return frame_.device->allocate(dtype, shape);
}

void KernelContext::check_limits() const {
  const char* reason = frame_.execution != nullptr ? frame_.execution->reason_to_stop() : nullptr;
  if (reason != nullptr) throw Error(reason);
}

void KernelContext::split(std::int64_t count, std::int64_t grain,
                          const std::function<void(std::int64_t, std::int64_t)>& body) const {
  frame_.pool->parallel_for(count, grain, body);
}

}  // namespace freshet
