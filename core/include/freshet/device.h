// What users see of devices.
#pragma once

#include <cstddef>

namespace freshet {

/// The GPUs that Freshet can use: "gpu:0" and so on.
int gpu_count();

/// Bytes of the tensors that runs made, variables and fetched results included, and feeds not.
struct MemoryStats {
  std::size_t in_use = 0;
  std::size_t peak = 0;
  /// What is in use, and what is kept for reuse.
  std::size_t reserved = 0;
  /// How often host memory was taken from the system.
  std::size_t system_allocations = 0;
};

}  // namespace freshet
