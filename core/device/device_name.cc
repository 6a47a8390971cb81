// The number in a device's name.
#include "core/build/scopes.h"
#include "core/device/device.h"

namespace freshet::internal {

int device_index(const std::string& name) {
  const std::string canonical = canonical_device(name);
  return std::stoi(canonical.substr(canonical.find(':') + 1));
}

}  // namespace freshet::internal
