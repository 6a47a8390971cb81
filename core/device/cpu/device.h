// The CPU device. Each logical one has a memory pool of its own, and all can read each other's.
#pragma once

#include "core/device/device.h"

namespace freshet::internal {

std::shared_ptr<Device> make_cpu_device();

}  // namespace freshet::internal
