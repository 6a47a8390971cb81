// Finding and opening GPUs. cuda/ defines these, if it is built.
#pragma once

#include "core/device/device.h"

namespace freshet::internal {

struct GpuCount {
  int count;
  std::string why_none;
};

GpuCount count_gpus();
/// `index` is below that count.
std::shared_ptr<Device> make_gpu(int index, const DeviceOptions& options);

}  // namespace freshet::internal
