// A session's devices, and the services that kernels get from theirs.
#include "runtime/device.h"

#include "core/message.h"
#include "core/scopes.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/thread_pool.h"

namespace freshet {
namespace internal {

Devices::Devices(const std::string& default_name)
    : default_name_(canonical_device(default_name.empty() ? "cpu" : default_name)) {
  get({});
}

Device& Devices::get(const std::string& name) {
  const std::string& full = name.empty() ? default_name_ : name;
  require(full.starts_with("cpu:"), "there is no device {}: Freshet runs on CPUs only", full);
  const std::scoped_lock lock(mutex_);
  if (!devices_.contains(full)) devices_.emplace(full, make_cpu_device());
  return *devices_.at(full);
}

}  // namespace internal

Tensor KernelContext::allocate(DType dtype, const Shape& shape) const {
  internal::require(shape.known(), "cannot allocate a tensor of shape {}", shape);
  return frame_.device->allocate(dtype, shape);
}

void KernelContext::split(std::int64_t count, std::int64_t grain,
                          const std::function<void(std::int64_t, std::int64_t)>& body) const {
  frame_.pool->parallel_for(count, grain, body);
}

}  // namespace freshet
