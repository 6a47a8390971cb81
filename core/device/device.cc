// A session's devices.
#include "core/device/device.h"

#include <cstdlib>

#include "core/build/scopes.h"
#include "core/device/cpu/device.h"
#include "core/device/gpus.h"
#include "core/tensor/message.h"

namespace freshet {
namespace internal {

#ifndef FRESHET_WITH_CUDA
GpuCount count_gpus() { return {0, "this Freshet was built without CUDA"}; }
std::shared_ptr<Device> make_gpu(int /*index*/, const DeviceOptions& /*options*/) { return {}; }
#endif

bool gpu_uses(std::string_view mechanism) {
  const char* without = std::getenv("FRESHET_GPU_WITHOUT");  // NOLINT(concurrency-mt-unsafe)
  return without == nullptr ||
         message(",{},", without).find(message(",{},", mechanism)) == std::string::npos;
}

void require_device(const std::string& name) {
  if (name.starts_with("cpu:")) return;
  const GpuCount found = count_gpus();
  require(found.count > 0, "there is no device {}: {}", name, found.why_none);
  require(device_index(name) < found.count, "there is no device {}: the last is gpu:{}", name,
          found.count - 1);
}

Devices::Devices(const DeviceOptions& options) : options_(options) {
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

}  // namespace freshet
