// Fuzzes the names of devices.
#include "core/device/device.h"

#include "core/build/scopes.h"
#include "tests/fuzz/harness.h"

void fuzz(std::string_view input) {
  int index = 0;
  try {
    index = fr::internal::device_index(std::string(input));
  } catch (const fr::Error&) {
    return;
  }
  const std::string name = fr::internal::canonical_device(input);
  check(index >= 0 && index <= 255, "a device's number is from 0 to 255");
  check(name == std::string(input.substr(0, 3)) + ':' + std::to_string(index),
        "the canonical name has the kind and the number");
  check(fr::internal::canonical_device(name) == name, "a canonical name stays as it is");
}
