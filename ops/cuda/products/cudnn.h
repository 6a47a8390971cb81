// The one wrapper around cuDNN's convolutions.
#pragma once

#include <freshet/primitive.h>

#include <memory>

#include "ops/defs/products/window.h"

namespace freshet::internal::cuda {

/// One pass over NHWC images and an OHWI filter, with its descriptors and algorithm.
class Cudnn {
 public:
  /// The GPU remembers it, and its choice. `window` has equal padding on both sides, and every
  /// array has 1 to 2^31 - 1 elements.
  static std::shared_ptr<Cudnn> find(const KernelContext& c, ConvPass pass, const Window& window,
                                     DType dtype);

  Cudnn(const KernelContext& c, ConvPass pass, const Window& window, DType dtype);

  /// Writes the array that the pass computes, or adds to it. False if no algorithm can.
  bool run(const KernelContext& c, void* image, void* filter, void* output, bool adds);

 private:
  struct State;

  ConvPass pass_;
  DType dtype_;
  std::shared_ptr<State> state_;
};

}  // namespace freshet::internal::cuda
