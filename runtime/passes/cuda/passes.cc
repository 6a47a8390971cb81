// A GPU's passes. It leaves scalars to the host, node by node, and nothing else.
#include "runtime/passes/passes.h"

namespace freshet::internal {

const BackendPasses& cuda_passes() {
  static const BackendPasses all{
      .passes = {{"pack_filters", &Passes::hoist, pack_filters},
                 {"rematerialize", &Passes::rematerialize, rematerialize},
                 {"fuse", &Passes::fuse, fuse}},
      .largest_folded = -1,
      .launches = true};
  return all;
}

}  // namespace freshet::internal
