// Turns generated source into kernels, with NVRTC.
#pragma once

#include <string>

namespace freshet::internal::cuda {

/// Each source's one kernel has this name, 256 threads a block, and one struct for a parameter.
constexpr const char* kKernelName = "freshet_fusion";

/// What each source starts with: loads, stores, sums over a block, and the element-wise table's
/// words. It includes "intrinsics.h", which has the few lines that only a GPU's compiler takes.
extern const char* const kPrelude;
extern const char* const kIntrinsics;

/// What `cudaLaunchKernel` takes. It lasts as long as the process, and its code is kept on the
/// disk.
const void* load_kernel(const std::string& source, int architecture);

}  // namespace freshet::internal::cuda
