// The one wrapper around cuDNN's convolutions.
#pragma once

#include <freshet/primitive.h>

#include <memory>

#include "ops/window.h"

namespace freshet::internal::cuda {

/// One pass over NHWC images and an OHWI filter, with its descriptors and algorithm.
class Cudnn {
 public:
  /// Null if cuDNN has no algorithm for it. The GPU remembers the choice. `window` has equal
  /// padding on both sides, and every array has 1 to 2^31 - 1 elements.
  static std::shared_ptr<const Cudnn> find(const KernelContext& c, ConvPass pass,
                                           const Window& window, DType dtype);

  Cudnn(ConvPass pass, const Window& window, DType dtype);

  /// Writes the array that the pass computes, or adds to it.
  void run(const KernelContext& c, void* image, void* filter, void* output, bool adds) const;

 private:
  struct Descriptors;

  bool choose(const KernelContext& c);

  ConvPass pass_;
  DType dtype_;
  std::shared_ptr<Descriptors> descriptors_;
  int algorithm_ = 0;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace freshet::internal::cuda
