// The services that kernels get from their device.
#include <algorithm>

#include "core/device/cpu/thread_pool.h"
#include "core/device/device.h"
#include "core/tensor/message.h"

namespace freshet {

void KernelContext::no_such_tensor(std::size_t i, bool is_output) const {
  internal::fail("its kernel asks for {} {}, but it has {}, numbered from 0",
                 is_output ? "output" : "input", i,
                 is_output ? call_.outputs.size() : call_.inputs.size());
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
  internal::Accelerator* accelerator = call_.device->accelerator();
  internal::require(accelerator != nullptr, "a CPU kernel has no stream");
  return accelerator->stream();
}

Tensor KernelContext::allocate(DType dtype, const Shape& shape) const {
  internal::require(shape.known(), "cannot allocate a tensor of shape {}", shape);
  return call_.device->allocate(dtype, shape);
}

void KernelContext::check_limits() const {
  const char* reason = call_.reason_to_stop != nullptr ? (*call_.reason_to_stop)() : nullptr;
  if (reason != nullptr) throw Error(reason);
}

void KernelContext::split(std::int64_t count, std::int64_t grain,
                          const std::function<void(std::int64_t, std::int64_t)>& body) const {
  call_.pool->parallel_for(count, grain, body);
}

}  // namespace freshet
